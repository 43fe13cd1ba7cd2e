// Counter is a whole sharded service. Any copy answers /count?key=KEY, and no request fails while copies come and go.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"shardwright"
)

var shards sync.Map // By number. Each is a *sync.Map of counts, which start from zero wherever it arrives.

func count(w http.ResponseWriter, r *http.Request) {
	counts, _ := shards.LoadOrStore(shardwright.GuardFrom(r.Context()).Shard(), new(sync.Map))
	n, _ := counts.(*sync.Map).LoadOrStore(r.URL.Query().Get("key"), new(atomic.Int64))
	fmt.Fprintln(w, n.(*atomic.Int64).Add(1))
}

func main() {
	ctx, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	address, m := os.Getenv("SHARDWRIGHT_SERVER"), must(shardwright.MapFromEnv())
	router := must(m.Router(ctx))
	worker := must(m.StartWorker(ctx, shardwright.WorkerConfig{
		Group:   os.Getenv("SHARDWRIGHT_GROUP"),
		Servers: []string{address},
		Release: func(_ context.Context, order shardwright.Order) error { shards.Delete(order.Shard); return nil },
	}))
	sharded := worker.Middleware(router.Transport(shardwright.QueryKey("key")))
	go func() { log.Fatal(http.ListenAndServe(address, sharded(http.HandlerFunc(count)))) }()
	<-ctx.Done()
	must(0, worker.Leave(context.Background()))
	time.Sleep(time.Second) // Requests on old routes are still on their way.
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
