"""Environments: what the policy is asked, and what answers it between turns."""
