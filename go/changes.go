package shardwright

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
)

// Change is one part of a new version. Pass one or more to [Map.Apply].
type Change struct {
	kind string
	body any
}

type object = map[string]any

// ShardID is a shard's number or, in a named map, its name.
type ShardID interface{ int | string }

// Join adds a group.
func Join(name string, group Group) Change {
	return Change{"join", object{"groups": object{name: group}}}
}

// Leave removes groups.
func Leave(groups ...string) Change { return Change{"leave", object{"groups": groups}} }

// Move reassigns one shard and nothing else.
func Move[S ShardID](shard S, group string) Change {
	return Change{"move", object{"shard": shard, "group": group}}
}

// Pin is a [Move] that lasts through later rebalancing.
func Pin[S ShardID](shard S, group string) Change {
	return Change{"move", object{"shard": shard, "group": group, "pin": true}}
}

// Unpin ends a shard's pin.
func Unpin[S ShardID](shard S) Change { return Change{"unpin", object{"shard": shard}} }

// Update gives a group those fields of to that are set. A label with an empty value is removed.
func Update(name string, to Group) Change {
	return Change{"update", struct {
		Name string `json:"group"`
		Group
	}{name, to}}
}

// Drain moves every shard off a group, and keeps the group with weight 0.
func Drain(group string) Change { return Change{"update", object{"group": group, "weight": 0}} }

// Rebalance evens the map out.
func Rebalance() Change { return Change{"rebalance", object{}} }

// Grow divides each shard, so that there are this many. No key changes group.
func Grow(shards int) Change { return Change{"grow", object{"shards": shards}} }

// AddShards adds shards to a named map.
func AddShards(names ...string) Change { return Change{"shards", object{"add": names}} }

// RemoveShards removes shards from a named map.
func RemoveShards(names ...string) Change { return Change{"shards", object{"remove": names}} }

// AddRule adds a rule, or replaces the one of that name.
func AddRule(name string, rule Rule) Change {
	return Change{"rules", object{"add": object{name: rule}}}
}

// RemoveRule removes a rule.
func RemoveRule(name string) Change { return Change{"rules", object{"remove": []string{name}}} }

// ApplyOptions are for [Map.ApplyWith].
type ApplyOptions struct {
	DryRun         bool    // Only plan it.
	IfVersion      *uint64 // Fail with ErrVersionConflict unless this is the newest version.
	IfGeneration   *uint64 // The same, if the map was restored or created again.
	Reason         string  // For the history.
	AcceptDataLoss bool    // Needed to remove a shard from a durable map.
}

// Apply makes the changes as one version, and rebalances once, with the fewest moves.
func (m *Map) Apply(ctx context.Context, changes ...Change) (Outcome, error) {
	return m.ApplyWith(ctx, ApplyOptions{}, changes...)
}

// ApplyWith is [Map.Apply] with options.
func (m *Map) ApplyWith(ctx context.Context, options ApplyOptions, changes ...Change) (Outcome, error) {
	query := url.Values{
		"dry_run":          {strconv.FormatBool(options.DryRun)},
		"accept_data_loss": {strconv.FormatBool(options.AcceptDataLoss)},
		"reason":           {options.Reason},
	}
	for name, number := range map[string]*uint64{"if_version": options.IfVersion, "if_generation": options.IfGeneration} {
		if number != nil {
			query.Set(name, decimal(*number))
		}
	}
	list := make([]object, len(changes))
	for i, change := range changes {
		list[i] = object{change.kind: change.body}
	}
	return ask[Outcome](ctx, m, request{method: http.MethodPost, path: "/batch", query: query, body: object{"changes": list}, once: true})
}

func decimal(number uint64) string { return strconv.FormatUint(number, 10) }
