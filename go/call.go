package shardwright

import (
	"context"
	"errors"
	"net"
	"time"
)

// A call waits this long for a holder that takes it, and less for a shard that has no holder at all.
const (
	holdTime     = 20 * time.Second
	noHolderTime = 3 * time.Second
)

// Call runs attempt with the route of key, until a holder takes the request. It tries again only after [ErrNotServing]
// or a failure to connect, which say that the request did not run. After 20 s it fails with [ErrUnavailable].
func (r *Router) Call(ctx context.Context, key string, attempt func(Route) error) error {
	began := time.Now()
	hadHolder := began
	for wait := 2 * time.Millisecond; ; wait = min(2*wait, 100*time.Millisecond) {
		route, changed, err := r.route(key)
		if err != nil {
			return err
		}
		if err = errors.New("it has no holder with an address"); len(route.Servers) > 0 {
			if err = attempt(route); !errors.Is(err, ErrNotServing) && !isUnsent(err) {
				return err
			}
			hadHolder = time.Now()
		}
		select {
		case <-changed:
		case <-time.After(wait):
		case <-ctx.Done():
			err = ctx.Err()
		}
		if ctx.Err() != nil || time.Since(began) > holdTime || time.Since(hadHolder) > noHolderTime {
			return errorf(ErrUnavailable, "nobody took the request for shard %d, so it did not run: %w", route.Shard, err)
		}
	}
}

// isUnsent reports whether a request failed for want of a connection.
func isUnsent(err error) bool {
	var op *net.OpError
	return errors.As(err, &op) && op.Op == "dial"
}
