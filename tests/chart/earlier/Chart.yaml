apiVersion: v2
name: corral
description: The operator as the chart of commit 90b899b renders it for the namespace "upgraded". It takes no Lease.
version: 0.1.0
