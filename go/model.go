package shardwright

import "encoding/json"

// Mode says how a map's shards change hands.
type Mode string

// The modes.
const (
	Table   Mode = "table"   // The map is only an assignment, and has no workers.
	Leased  Mode = "leased"  // A silent worker's shards go to others.
	Durable Mode = "durable" // A group has the only copy of its shards, so nobody takes them away.
)

// Settings are a map's. A nil or empty field is left as it is.
type Settings struct {
	LeaseMillis          int64  `json:"lease_ms,omitempty"`
	GraceMillis          *int64 `json:"grace_ms,omitempty"`
	ReleaseTimeoutMillis int64  `json:"release_timeout_ms,omitempty"`
	MinGroups            *int   `json:"min_groups,omitempty"`
	MaxHandoffs          int    `json:"max_handoffs,omitempty"`
	Paused               *bool  `json:"paused,omitempty"`
	KeepServing          *bool  `json:"keep_serving,omitempty"`
	Standbys             *int   `json:"standbys,omitempty"`
	Balance              string `json:"balance,omitempty"` // "count" or "load".
	MinLoad              *int64 `json:"min_load,omitempty"`
	LoadWindowMillis     int64  `json:"load_window_ms,omitempty"`
}

// MapSpec describes a map to create.
type MapSpec struct {
	Name   string `json:"name"`
	Shards int    `json:"shards"`
	Named  bool   `json:"named,omitempty"` // Its shards have names, and it starts with none.
	Mode   Mode   `json:"mode,omitempty"`
	Settings
}

// MapInfo is a map as it is now.
type MapInfo struct {
	MapSpec
	ID         uint64 `json:"id"`
	Version    uint64 `json:"version"`
	Generation uint64 `json:"generation"` // It changes when the map is restored or created again.
}

// Group is an owner of shards.
type Group struct {
	Servers []string          `json:"servers,omitempty"`
	Weight  int               `json:"weight,omitempty"` // In [Join], 0 means 1.
	Zone    string            `json:"zone,omitempty"`
	Labels  map[string]string `json:"labels,omitempty"`
}

// Rule says where some shards may go.
type Rule struct {
	Shards  []string          `json:"shards"` // Numbers and ranges such as "3-7", or names and prefixes such as "eu-*".
	Require map[string]string `json:"require,omitempty"`
	Apart   bool              `json:"apart,omitempty"`
	Prefer  bool              `json:"prefer,omitempty"`
}

// Config is one version of a map. Its slices are by shard, and "" in them means none.
type Config struct {
	Version    uint64           `json:"version"`
	Generation uint64           `json:"generation"`
	Shards     []string         `json:"shards"` // The group that each is assigned to.
	Standbys   [][]string       `json:"standbys"`
	Names      []string         `json:"names"`
	Groups     map[string]Group `json:"groups"`
	Rules      map[string]Rule  `json:"rules"`
	Pins       []int            `json:"pins"`
}

// Reassignment is a shard whose target has changed.
type Reassignment struct {
	Shard int    `json:"shard"`
	From  string `json:"from"`
	To    string `json:"to"`
}

// Growth is a change in the number of shards. To is a multiple of From.
type Growth struct {
	From int `json:"from"`
	To   int `json:"to"`
}

// Children returns the first of the shards that parent becomes, and the one after the last.
func (g Growth) Children(parent int) (first, end int) {
	return parent * (g.To / g.From), (parent + 1) * (g.To / g.From)
}

// Delta is how a version differs from the one before.
type Delta struct {
	Moves   []Reassignment `json:"moves"`
	Added   map[int]string `json:"added"` // The names of new shards, by number.
	Removed map[int]string `json:"removed"`
	Growth  *Growth        `json:"growth"`
}

// Outcome is what a change did, or in a dry run would do.
type Outcome struct {
	Version  uint64   `json:"version"`
	Changed  bool     `json:"changed"`
	Warnings []string `json:"warnings"`
	Delta
}

// Event is the making of one version.
type Event struct {
	Version    uint64 `json:"version"`
	Generation uint64 `json:"generation"`
	UnixMillis int64  `json:"unix_millis"`
	Actor      string `json:"actor"`
	Reason     string `json:"reason"`
	Delta
}

// Status is a map's health, and how far its holders are from its newest config.
type Status struct {
	Version uint64        `json:"version"`
	Healthy bool          `json:"healthy"`
	Settled bool          `json:"settled"`
	Verdict string        `json:"verdict"` // The state of the map in one sentence.
	Holders []string      `json:"holders"` // By shard.
	Groups  []GroupStatus `json:"groups"`
	Failing []Failure     `json:"failing"`
}

// GroupStatus is one group's part in a map.
type GroupStatus struct {
	Name          string          `json:"name"`
	Servers       []string        `json:"servers"`
	Weight        int             `json:"weight"`
	Health        string          `json:"health"`
	Target        int             `json:"target"` // How many shards it is to have.
	Held          int             `json:"held"`
	ReadyStandbys int             `json:"ready_standbys"`
	Load          int64           `json:"load"`
	Report        json.RawMessage `json:"report"`
}

// Failure is a shard that cannot be served.
type Failure struct {
	Shard  int    `json:"shard"`
	Group  string `json:"group"`
	Error  string `json:"error"`
	Parked bool   `json:"parked"` // It has failed everywhere, and waits for [Map.Retry].
}

// Permit says whether a group may restart now.
type Permit struct {
	Granted bool   `json:"granted"`
	Verdict string `json:"verdict"`
}

// Route is where a shard is served.
type Route struct {
	Shard   int      `json:"shard"`
	Name    string   `json:"name"`   // In a named map.
	Holder  string   `json:"holder"` // Empty if it has none.
	Epoch   uint64   `json:"epoch"`
	Servers []string `json:"servers"` // The holder's. Do not change them.
}

// Standby is a group whose copy of a shard has caught up. It can still be behind the holder.
type Standby struct {
	Group   string
	Zone    string
	Servers []string
}

// Order is one step of a hand-off, or an order to follow.
type Order struct {
	Shard     int      `json:"shard"`
	Name      string   `json:"name"`       // The shard's, in a named map.
	Step      string   `json:"step"`       // "prepare", "follow", "release", "acquire" or "drop".
	Epoch     uint64   `json:"epoch"`      // In an acquire, this worker's fencing token.
	HeldEpoch uint64   `json:"held_epoch"` // In a release, fence your last writes with this. Epoch is the next holder's.
	Peer      string   `json:"peer"`       // The other group, if there is one.
	Servers   []string `json:"servers"`    // That group's.
	Shards    int      `json:"shards"`     // How many the map has, unless it is named.
	Parent    *int     `json:"parent"`     // The shard that this one was part of, in its first orders after a growth.
}
