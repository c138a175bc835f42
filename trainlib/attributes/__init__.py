"""Look into the user's objects: describe and copy them, follow their changes, put them back."""
