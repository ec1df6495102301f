"""The product with the real programs that it meets on a platform: Argo CD, Prometheus, NFS, MinIO and Garage.

The tests install and start each one. A case belongs here only if a stand-in could not show it.
"""
