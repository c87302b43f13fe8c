"""What each stage does to items, apart from where and when it runs."""
