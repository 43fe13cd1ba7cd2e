package shardwright_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"shardwright"
	"shardwright/shardwrighttest"
)

func TestKeysHashAsTheManualSays(t *testing.T) {
	for key, want := range map[string][3]int{
		"foo": {7, 190, 548635}, "{user:42}:cart": {9, 248, 392319}, "{}foo": {5, 148, 633909}, "é": {6, 159, 54756},
	} {
		got := [3]int{shardwright.ShardOfKey(key, 10), shardwright.ShardOfKey(key, 256), shardwright.ShardOfKey(key, 1_000_000)}
		if got != want {
			t.Errorf("%q is in %v, not %v", key, got, want)
		}
	}
}

func TestEndpointsMayBeUntidyButNotAmbiguous(t *testing.T) {
	for endpoints, isValid := range map[string]bool{
		" a:1 , HTTPS://b:2/ ,": true, "[::1]:7400": true, "a": false, "": false, "a:1/v1": false, "ftp://a:1": false, "http://a:1,https://b:2": false,
	} {
		_, err := shardwright.NewClient(shardwright.ClientConfig{Endpoints: strings.Split(endpoints, ",")})
		if isValid != (err == nil) || !isValid && !errors.Is(err, shardwright.ErrInvalid) {
			t.Errorf("%q gave %v", endpoints, err)
		}
	}
}

func TestEveryChangeIsTakenAndAWatchOutlivesTheController(t *testing.T) {
	t.Parallel()
	ctx, controller := t.Context(), shardwrighttest.Start(t)
	m := controller.CreateMap(shardwright.MapSpec{Name: "t", Shards: 4})
	first, router := must(m.Query(ctx)), must(m.Router(ctx))
	defer router.Close()
	big := map[string]string{"size": "big"}
	changes := []shardwright.Change{
		shardwright.Join("a", shardwright.Group{Servers: []string{"a:1"}}), shardwright.Join("b", shardwright.Group{Weight: 3}),
		shardwright.Move(1, "a"), shardwright.Rebalance(), shardwright.Pin(3, "a"), shardwright.Unpin(3),
		shardwright.Update("b", shardwright.Group{Servers: []string{"b:1"}, Labels: big}), shardwright.Grow(8),
		shardwright.AddRule("r", shardwright.Rule{Shards: []string{"0-3"}, Require: big}), shardwright.RemoveRule("r"),
		shardwright.Drain("a"), shardwright.Leave("a"),
	}
	made := 0
	must(m.Apply(ctx, changes[0]))
	for event, err := range m.Watch(ctx, first) {
		if made++; err != nil || event.Version != uint64(made) {
			t.Fatalf("event %d is %+v, %v", made, event, err)
		}
		if made == len(changes) {
			break
		}
		if made == 4 {
			controller.Restart()
		}
		if outcome := must(m.Apply(ctx, changes[made])); !outcome.Changed {
			t.Fatalf("change %d did nothing", made)
		}
	}
	if config := must(m.Query(ctx)); !slices.Equal(config.Shards, slices.Repeat([]string{"b"}, 8)) || len(must(m.QueryVersion(ctx, 1)).Shards) != 4 {
		t.Fatalf("the config is %+v", config)
	}
	want := must(m.Locate(ctx, "foo"))
	eventually(t, "the router agrees", func() bool {
		route := must(router.Route("foo"))
		return route.Shard == want.Shard && slices.Equal(route.Servers, []string{"b:1"})
	})
	_, err := m.ApplyWith(ctx, shardwright.ApplyOptions{IfVersion: &first.Version}, shardwright.Rebalance())
	if !errors.Is(err, shardwright.ErrVersionConflict) {
		t.Fatal(err)
	}
	if err := m.Delete(ctx); err != nil || len(must(controller.Client.Maps(ctx))) != 1 {
		t.Fatal(err)
	}
}

func TestAChangeWhoseAnswerIsLostRunsOnceOrIsInDoubt(t *testing.T) {
	t.Parallel()
	controller := shardwrighttest.Start(t)
	must(controller.Client.Maps(t.Context()))
	var losses atomic.Int64
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	lossy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		out := must(http.NewRequest(r.Method, "http://"+controller.Endpoint+r.RequestURI, bytes.NewReader(must(io.ReadAll(r.Body)))))
		out.Header = r.Header
		response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(out)
		if err != nil {
			panic(err)
		}
		defer response.Body.Close()
		switch losses.Add(1) {
		case 3:
			w.WriteHeader(response.StatusCode)
			must(io.Copy(w, response.Body))
		case 5:
			cancel()
			fallthrough
		default:
			panic(http.ErrAbortHandler)
		}
	}))
	defer lossy.Close()
	m := must(shardwright.NewClient(shardwright.ClientConfig{Endpoints: []string{lossy.URL}})).Map("default")
	if outcome := must(m.Apply(ctx, shardwright.Join("a", shardwright.Group{}))); !outcome.Changed || outcome.Version != 1 {
		t.Fatalf("the repeat gave %+v", outcome)
	}
	if _, err := m.Apply(ctx, shardwright.Leave("a")); !errors.Is(err, shardwright.ErrUnknown) || !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

func TestAChangeIsInDoubtIfItsNodeDiesAfterTakingItOnAnOldConnection(t *testing.T) {
	t.Parallel()
	var node *httptest.Server
	node = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			_ = node.Listener.Close()
			panic(http.ErrAbortHandler)
		}
		must(w.Write([]byte("{}")))
	}))
	defer node.Close()
	client := must(shardwright.NewClient(shardwright.ClientConfig{Endpoints: []string{node.URL}, Timeout: 2 * time.Second}))
	eventually(t, "a connection is open", func() bool { _, err := client.Maps(t.Context()); return err == nil })
	if _, err := client.CreateMap(t.Context(), shardwright.MapSpec{Name: "m"}); !errors.Is(err, shardwright.ErrUnknown) {
		t.Fatal(err)
	}
}

func TestAStreamLeavesANodeThatGoesSilent(t *testing.T) {
	t.Parallel()
	controller := shardwrighttest.Start(t)
	// It keeps its stream from timing out, so only a ping can end that.
	silent := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for r.Context().Err() == nil {
			if r.URL.Path != "/healthz" {
				_, _ = w.Write([]byte(":\n"))
				w.(http.Flusher).Flush()
			}
			time.Sleep(10 * time.Millisecond)
		}
	}))
	defer silent.Close()
	before := must(controller.Client.Map("default").Query(t.Context()))
	must(controller.Client.Map("default").Apply(t.Context(), shardwright.Join("a", shardwright.Group{})))
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	client := must(shardwright.NewClient(shardwright.ClientConfig{Endpoints: []string{silent.URL, controller.Endpoint}}))
	for event, err := range client.Map("default").Watch(ctx, before) {
		if err != nil || event.Version != 1 {
			t.Fatal(event, err)
		}
		return
	}
	t.Fatal("the watch gave nothing")
}

func TestTheEnvironmentGivesTLSAndAToken(t *testing.T) {
	secrets := filepath.Join(t.TempDir(), "secrets")
	must(exec.Command(os.Getenv("SHARDWRIGHT_BINARY"), "init", secrets, "--hosts", "127.0.0.1").Output())
	t.Setenv("SHARDWRIGHT_ENDPOINTS", shardwrighttest.Start(t, "--secrets-dir", secrets).Endpoint)
	t.Setenv("SHARDWRIGHT_SECRETS_DIR", secrets)
	must(must(shardwright.MapFromEnv()).Info(t.Context()))
	t.Setenv("SHARDWRIGHT_TOKEN", "wrong")
	if _, err := must(shardwright.MapFromEnv()).Info(t.Context()); !errors.Is(err, shardwright.ErrUnauthenticated) {
		t.Fatal(err)
	}
}
