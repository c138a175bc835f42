"""Whether a column is better higher or lower, judged by its name."""

import re

_HIGHER = """
    acc accuracy ap ar auc aucpr aucroc auprc aupr auroc bleu chrf ccc cider corr corrcoef
    correlation dice em fbeta fscore hit hits iou jaccard kappa kendall map mar mcc meteor miou
    mrr ndcg pearson pearsonr prauc precision psnr recall reward rocauc rouge rougel sacrebleu
    sdr sensitivity similarity snr spearman spearmanr specificity ssim tpr
"""
_HIGHER_PHRASES = ("exact match", "explained variance", "r squared")
# Any of these outweighs the words above, as in "dice_loss", "top5_error" and "neg_auc".
_LOWER = """
    cost diff dist distance divergence drop err error errors gap grad loss losses mae mape minus
    entropy mse neg negative nll norm penalty rmse std
"""
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")


def higher_is_better(column: str) -> bool:
    """Whether it is named as one of the usual scores. Its label, such as "val/", does not count."""
    name = column.partition("/")[2] or column
    words = [word.lower() for word in _WORD.findall(name)]  # "valAcc" has two, and so has "mAP".
    words += re.findall(r"[a-z]+\d*", name.lower())
    stems = {word.rstrip("0123456789") for word in words}
    if stems.intersection(_LOWER.split()) or re.match(r"\s*1?\s*-", name):
        return False
    numbered = any(re.fullmatch(r"(f|top)\d+|r2", word) for word in words)
    phrases = any(phrase in " ".join(words) for phrase in _HIGHER_PHRASES)
    return numbered or phrases or not stems.isdisjoint(_HIGHER.split())
