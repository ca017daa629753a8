apiVersion: v2
name: tokenbus
description: An LLM inference server with several models and tenants behind one URL
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
