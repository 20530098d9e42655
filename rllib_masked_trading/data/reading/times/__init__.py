"""When each bar begins."""
