package shardwright

import (
	"context"
	"maps"
	"net/url"
	"slices"
	"sync"
	"time"
)

// Router is a view of who holds each shard. It follows the controller in the background, and keeps answering while that
// is down. It can be a moment behind, so a holder must still take a [Guard].
type Router struct {
	stop context.CancelFunc

	mu      sync.RWMutex
	shards  []routeChange
	numbers map[string]int // Nil unless the map is named.
	servers map[string][]string
	zones   map[string]string
	changed chan struct{} // Closed and replaced at each change.
}

type routeChange struct {
	Shard    int
	Holder   string
	Epoch    uint64
	Name     string
	Standbys []string
}

// routesEvent has either all the routes, in its first four fields, or Changes.
type routesEvent struct {
	Holders  []string
	Epochs   []uint64
	Names    []string
	Standbys [][]string
	Changes  []routeChange
	Servers  map[string][]string
	Zones    map[string]string
	Removed  []string
}

// Router loads the map's routes. They are kept up to date until [Router.Close]; ctx is only for loading them.
func (m *Map) Router(ctx context.Context) (*Router, error) {
	all, err := ask[routesEvent](ctx, m, get("/routes", nil))
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	r := &Router{stop: stop, changed: make(chan struct{})}
	r.apply(all)
	read := func(events *stream) error {
		for {
			var event routesEvent
			if err := events.next(&event); err != nil {
				return err
			}
			r.apply(event)
		}
	}
	go func() {
		for ctx.Err() == nil {
			if err := m.client.follow(ctx, m.path+"/routes/watch", func() url.Values { return nil }, read); ctx.Err() == nil {
				m.client.log.Warn("routing from the last known view", "error", err)
				pause(ctx, time.Second)
			}
		}
	}()
	return r, nil
}

// Close stops following the controller.
func (r *Router) Close() { r.stop() }

func (r *Router) apply(event routesEvent) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if event.Holders != nil {
		r.shards, r.numbers = make([]routeChange, 0, len(event.Holders)), nil
		r.servers, r.zones = map[string][]string{}, map[string]string{}
		if event.Names != nil {
			r.numbers = map[string]int{}
		}
		for shard, holder := range event.Holders {
			r.set(routeChange{shard, holder, at(event.Epochs, shard), at(event.Names, shard), at(event.Standbys, shard)})
		}
	}
	for _, change := range event.Changes {
		r.set(change)
	}
	for _, group := range slices.AppendSeq(event.Removed, maps.Keys(event.Servers)) {
		delete(r.servers, group)
		delete(r.zones, group)
	}
	maps.Copy(r.servers, event.Servers)
	maps.Copy(r.zones, event.Zones)
	close(r.changed)
	r.changed = make(chan struct{})
}

func (r *Router) set(change routeChange) {
	r.shards = append(r.shards, make([]routeChange, max(change.Shard+1-len(r.shards), 0))...)
	// An earlier change of the same event may have given the old name another number.
	if old := r.shards[change.Shard].Name; r.numbers[old] == change.Shard {
		delete(r.numbers, old)
	}
	if r.shards[change.Shard] = change; change.Name != "" && r.numbers != nil {
		r.numbers[change.Name] = change.Shard
	}
}

func at[T any](list []T, place int) (item T) {
	if 0 <= place && place < len(list) {
		item = list[place]
	}
	return item
}

// Route returns where key is served, with no I/O. In a named map the key is a shard's name, and an unknown one is
// [ErrNotFound].
func (r *Router) Route(key string) (Route, error) {
	route, _, err := r.route(key)
	return route, err
}

// route also returns a channel that is closed when the answer may have changed.
func (r *Router) route(key string) (Route, <-chan struct{}, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if r.numbers == nil {
		return r.routeShard(ShardOfKey(key, len(r.shards))), r.changed, nil
	}
	shard, ok := r.numbers[key]
	if !ok {
		return Route{}, nil, errorf(ErrNotFound, "the map has no shard %.60q", key)
	}
	return r.routeShard(shard), r.changed, nil
}

// RouteShard returns where a shard is served. A number that is not in use has no holder.
func (r *Router) RouteShard(shard int) Route {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.routeShard(shard)
}

func (r *Router) routeShard(shard int) Route {
	it := at(r.shards, shard)
	return Route{Shard: shard, Name: it.Name, Holder: it.Holder, Epoch: it.Epoch, Servers: r.servers[it.Holder]}
}

// Standbys returns a shard's ready standbys.
func (r *Router) Standbys(shard int) (standbys []Standby) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, group := range at(r.shards, shard).Standbys {
		standbys = append(standbys, Standby{group, r.zones[group], r.servers[group]})
	}
	return standbys
}
