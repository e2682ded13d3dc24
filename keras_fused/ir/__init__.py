"""The graph that everything is lowered to, and the plan that the planner makes of it.

Both are plain data. They hold no tensor, and no layer.
"""
