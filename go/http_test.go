package shardwright_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"shardwright"
)

func serve(t *testing.T, m *shardwright.Map, group string, handler http.HandlerFunc) (*shardwright.Worker, string) {
	server, router := httptest.NewUnstartedServer(nil), must(m.Router(t.Context()))
	worker := start(t, m, shardwright.WorkerConfig{Group: group, Servers: []string{server.Listener.Addr().String()}})
	server.Config.Handler = worker.Middleware(router.Transport(shardwright.HeaderKey("X-User")))(handler)
	server.Start()
	t.Cleanup(server.Close)
	t.Cleanup(router.Close)
	return worker, server.URL
}

func send(client *http.Client, url string, body io.Reader, users ...string) (int, string) {
	request := must(http.NewRequest(http.MethodPost, url, body))
	request.Header["X-User"] = users
	response, err := client.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

func TestNoRequestFailsOrRunsTwiceWhileWorkersComeAndGo(t *testing.T) {
	_, m := leased(t, shardwright.MapSpec{Shards: 8})
	var mu sync.Mutex
	seen, epochs := map[string]bool{}, map[string]uint64{}
	handler := func(w http.ResponseWriter, r *http.Request) {
		body, user, epoch := string(must(io.ReadAll(r.Body))), r.Header.Get("X-User"), shardwright.GuardFrom(r.Context()).Epoch()
		mu.Lock()
		defer mu.Unlock()
		if seen[body] || epoch < epochs[user] {
			t.Errorf("request %s ran again, or at an old epoch", body)
		}
		seen[body], epochs[user] = true, epoch
		fmt.Fprint(w, body)
	}
	first, url := serve(t, m, "w0", handler)
	holds(t, first, 8)
	router := must(m.Router(t.Context()))
	defer router.Close()
	routed := &http.Client{Transport: router.Transport(shardwright.HeaderKey("X-User"))}

	var sent atomic.Int64
	var isOver atomic.Bool
	var clients sync.WaitGroup
	for i := range 4 {
		clients.Add(1)
		go func() {
			defer clients.Done()
			for !isOver.Load() {
				number := sent.Add(1)
				text := strconv.FormatInt(number, 10)
				// Of a known length and of none, through a worker and straight to the holder.
				body := []io.Reader{strings.NewReader(text), io.MultiReader(strings.NewReader(text))}[i%2]
				if status, echo := send([]*http.Client{http.DefaultClient, routed}[i/2], url, body, fmt.Sprint("user", number%23)); status != 200 || echo != text {
					t.Errorf("client %d got %d %s", i, status, echo)
					return
				}
			}
		}()
	}
	for round := range 4 {
		other, _ := serve(t, m, fmt.Sprint("other", round), handler)
		holds(t, other, 4)
		goal := sent.Load() + 50
		eventually(t, "it has had requests", func() bool { return sent.Load() > goal || t.Failed() })
		if err := other.Leave(t.Context()); err != nil {
			t.Error(err)
		}
	}
	isOver.Store(true)
	clients.Wait()
}

func TestTheServicesOwn421IsNotRepeatedAndAKeyIsRequired(t *testing.T) {
	_, m := leased(t, shardwright.MapSpec{Named: true})
	var calls atomic.Int64
	misdirected := func(w http.ResponseWriter, _ *http.Request) {
		calls.Add(1)
		w.WriteHeader(http.StatusMisdirectedRequest)
	}
	holder, _ := serve(t, m, "a", misdirected)
	must(m.Apply(t.Context(), shardwright.AddShards("ann")))
	holds(t, holder, 1)
	_, url := serve(t, m, "b", misdirected)
	for users, want := range map[string]int{"ann": 421, "bob": 404, "": 400, "ann bob": 400} {
		if status, text := send(http.DefaultClient, url, nil, strings.Fields(users)...); status != want {
			t.Errorf("%q got %d %s", users, status, text)
		}
	}
	if calls.Load() != 1 {
		t.Errorf("it ran %d times", calls.Load())
	}
}

type closeNoter struct {
	io.Reader
	closed chan struct{}
}

func (n closeNoter) Close() error { close(n.closed); return nil }

func TestAStreamedBodyIsSentWholeAndClosed(t *testing.T) {
	_, m := leased(t, shardwright.MapSpec{Shards: 1})
	holder, url := serve(t, m, "a", func(w http.ResponseWriter, r *http.Request) { must(w.Write(must(io.ReadAll(r.Body)))) })
	holds(t, holder, 1)
	router := must(m.Router(t.Context()))
	defer router.Close()
	body := closeNoter{strings.NewReader("streamed"), make(chan struct{})}
	if status, text := send(&http.Client{Transport: router.Transport(shardwright.HeaderKey("X-User"))}, url, body, "ann"); text != "streamed" {
		t.Fatal(status, text)
	}
	<-body.closed
}
