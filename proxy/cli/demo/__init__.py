"""`thinkproxy demo`: the real proxy before an engine that replays one recorded reply."""
