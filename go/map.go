package shardwright

import (
	"context"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"time"
)

// Map is a handle on one map.
type Map struct {
	client *Client
	path   string
}

// ask makes a call whose path is within the map's.
func ask[T any](ctx context.Context, m *Map, r request) (T, error) {
	var reply T
	r.path = m.path + r.path
	err := m.client.call(ctx, r, &reply)
	return reply, err
}

func get(path string, query url.Values) request {
	return request{method: http.MethodGet, path: path, query: query}
}

func post(path string, body any) request {
	return request{method: http.MethodPost, path: path, body: body, once: true}
}

func groupPath(group string) string { return "/groups/" + url.PathEscape(group) }

// Info returns the map's size, mode and settings.
func (m *Map) Info(ctx context.Context) (MapInfo, error) { return ask[MapInfo](ctx, m, get("", nil)) }

// Configure changes the settings that are set.
func (m *Map) Configure(ctx context.Context, settings Settings) (MapInfo, error) {
	return ask[MapInfo](ctx, m, request{method: http.MethodPatch, body: settings, once: true})
}

// Delete deletes the map and its history, unless a worker holds any of its shards.
func (m *Map) Delete(ctx context.Context) error {
	_, err := ask[MapInfo](ctx, m, request{method: http.MethodDelete, once: true})
	return err
}

// Query returns the newest config.
func (m *Map) Query(ctx context.Context) (Config, error) {
	return ask[Config](ctx, m, get("/config", nil))
}

// QueryVersion returns the config of that version, or the newest if there is none so high.
func (m *Map) QueryVersion(ctx context.Context, version uint64) (Config, error) {
	return ask[Config](ctx, m, get("/config", url.Values{"version": {decimal(version)}}))
}

// Locate asks where a key is served. A [Router] knows without asking.
func (m *Map) Locate(ctx context.Context, key string) (Route, error) {
	return ask[Route](ctx, m, get("/locate", url.Values{"key": {key}}))
}

// Status returns the map's health.
func (m *Map) Status(ctx context.Context) (Status, error) {
	return ask[Status](ctx, m, get("/status", nil))
}

// WaitSettled waits until every shard is served by its target.
func (m *Map) WaitSettled(ctx context.Context) (Status, error) {
	for verdict := "The controller has not answered."; ; {
		status, err := m.Status(ctx)
		if status.Settled || err != nil && !isTransient(err) {
			return status, err
		}
		if err == nil {
			verdict = status.Verdict
		}
		if !sleep(ctx, 50*time.Millisecond) {
			return status, fmt.Errorf("shardwright: %w before the map settled. %s", ctx.Err(), verdict)
		}
	}
}

// Retry forgets a shard's failures, and grants it again if it is parked.
func (m *Map) Retry(ctx context.Context, shard int) error {
	_, err := ask[struct{}](ctx, m, post("/retry", object{"shard": shard}))
	return err
}

// Permit asks whether a group may restart now, and still leave each shard a ready copy. The permit ends when the group
// is ready again, or after length.
func (m *Map) Permit(ctx context.Context, group string, length time.Duration) (Permit, error) {
	return ask[Permit](ctx, m, post(groupPath(group)+"/permit", object{"timeout_ms": max(length.Milliseconds(), 1)}))
}

// CancelPermit gives back the permit of a group that is not going to restart after all.
func (m *Map) CancelPermit(ctx context.Context, group string) error {
	_, err := ask[Permit](ctx, m, post(groupPath(group)+"/permit", object{"cancel": true}))
	return err
}

// ReportLoads reports a rate for each shard, by its name or its number as text. A [Worker] reports its own.
func (m *Map) ReportLoads(ctx context.Context, loads map[string]uint32) error {
	_, err := ask[struct{}](ctx, m, request{method: http.MethodPost, path: "/loads", body: object{"loads": loads}})
	return err
}

// Watch yields an event for each version after the one given, in order and across elections. An error ends it: that of
// ctx, [ErrCompacted], or [ErrVersionConflict] if the map was restored or created again.
func (m *Map) Watch(ctx context.Context, after Config) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		version := after.Version
		query := func() url.Values {
			return url.Values{"after": {decimal(version)}, "generation": {decimal(after.Generation)}}
		}
		err := m.client.follow(ctx, m.path+"/watch", query, func(events *stream) error {
			for {
				var event Event
				if err := events.next(&event); err != nil {
					return err
				}
				if version = event.Version; !yield(event, nil) {
					return nil
				}
			}
		})
		if err != nil {
			yield(Event{}, err)
		}
	}
}
