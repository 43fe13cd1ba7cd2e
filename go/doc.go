// Package shardwright shards a Go service with a Shardwright controller.
//
// A [Worker] holds some of a map's shards for this process. On each request it gives a [Guard] if this process alone
// holds the key's shard. A [Router] knows who holds the others. [Worker.Middleware] joins the two for an HTTP server, and
// [Router.Transport] serves an HTTP client. A [Client] reads and changes maps.
//
// Test your service with the package shardwrighttest, and under faults with "shardwright drill".
package shardwright
