"""Kubernetes for tests: installing it, starting it and talking to it. docs/cluster-tests.md is the manual."""

from tests.support.cluster.claim import Claim
from tests.support.cluster.client import Cluster
from tests.support.cluster.real_cluster import RealCluster

__all__ = ["Claim", "Cluster", "RealCluster"]
