"""Every decision between a fast path and a fallback.

Each module here has the decisions about one part, as functions that return None or a `Fallback`. A forward passes the
answer to its call's `Plan`, which logs it, raises under `strict`, and is what `report` shows afterwards.
"""
