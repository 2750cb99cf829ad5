apiVersion: v2
name: cgmeter
description: Per-container PMU counters, scheduler delay and its causes, from eBPF
type: application
version: 0.2.0
appVersion: 0.2.0
