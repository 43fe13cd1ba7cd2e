//go:build !linux

package shardwright

import "time"

var started = time.Now()

// uptime reads the monotonic clock, which on some systems stops while the machine sleeps.
func uptime() time.Duration { return time.Since(started) }
