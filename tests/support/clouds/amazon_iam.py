"""AWS's IAM, for policies that only allow: whatever no statement allows is denied.

docs.aws.amazon.com/IAM/latest/UserGuide/reference_policies_evaluation-logic.html
"""

import fnmatch


def allows(policies, action, resource=None):
    """Without a resource, only the action is checked."""
    for statement in (each for policy in policies for each in policy["Statement"]):
        assert statement["Effect"] == "Allow" and "Condition" not in statement, f"not modelled: {statement}"
        if _matches(statement["Action"], action) and (resource is None or _matches(statement["Resource"], resource)):
            return True
    return False


def _matches(patterns, name):
    return any(fnmatch.fnmatchcase(name, each) for each in ([patterns] if isinstance(patterns, str) else patterns))
