apiVersion: v2
name: cellfed
description: Personalized federated learning for wireless networks
type: application
version: 0.3.0-dev0
appVersion: 0.3.0.dev0
kubeVersion: ">=1.27.0-0"
