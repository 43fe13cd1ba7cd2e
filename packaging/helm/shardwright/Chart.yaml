apiVersion: v2
name: shardwright
description: A Raft-replicated shard controller, and a sharded key-value store that speaks Redis Cluster
type: application
version: 0.3.0
appVersion: "0.3.0"
