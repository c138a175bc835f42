"""What the tests share, with a file for each job. tests/release keeps frozen helpers of its own."""
