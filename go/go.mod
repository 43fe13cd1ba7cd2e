module shardwright

go 1.24
