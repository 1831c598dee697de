apiVersion: v2
name: corral
description: Many Ollama servers as one fast, dependable, metered Ollama
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [ollama, llm, gateway, operator]
