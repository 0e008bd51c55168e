"""Membership inference: whether an attacker can tell training images from held-out ones.

Every attack returns one membership score for each image, members first. Higher means member.
"""

from robvib.evaluators.membership.evaluator import Membership

__all__ = ["Membership"]
