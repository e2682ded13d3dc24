"""The graph that everything is converted to, the ops that it is lowered to, and the plan.

All are plain data. They hold no tensor, and no layer.
"""
