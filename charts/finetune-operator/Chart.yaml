apiVersion: v2
name: finetune-operator
description: Fine-tune language models on Kubernetes with one resource, and resume after any interruption.
type: application
version: 0.1.0
appVersion: "0.1.0"
