package shardwright_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"time"

	"shardwright"
)

func ExampleShardOfKey() {
	fmt.Println(shardwright.ShardOfKey("user:42", 256), shardwright.ShardOfKey("{user:42}:cart", 256))
	// Output: 248 248
}

func ExampleGrowth_Children() {
	fmt.Println(shardwright.Growth{From: 4, To: 16}.Children(1))
	// Output: 4 8
}

// Each shard has a job that runs on exactly one process.
func ExampleMap_StartWorker() {
	m, err := shardwright.MapFromEnv()
	if err != nil {
		log.Fatal(err)
	}
	worker, err := m.StartWorker(context.Background(), shardwright.WorkerConfig{
		Group: "worker-a",
		Acquire: func(shard context.Context, order shardwright.Order) error {
			go func() {
				for ; shard.Err() == nil; time.Sleep(time.Second) {
					fmt.Println("a write to shard", order.Shard, "with the fencing token", order.Epoch)
				}
			}()
			return nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	<-worker.Done()
}

func ExampleRouter_Transport() {
	m, err := shardwright.MapFromEnv()
	if err != nil {
		log.Fatal(err)
	}
	router, err := m.Router(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	defer router.Close()
	client := http.Client{Transport: router.Transport(shardwright.QueryKey("key"))}
	if response, err := client.Get("http://counters/count?key=apples"); err == nil {
		defer response.Body.Close()
		fmt.Println(response.Status)
	}
}

func ExampleMap_ApplyWith() {
	m, err := shardwright.MapFromEnv()
	if err != nil {
		log.Fatal(err)
	}
	version := uint64(7)
	join := shardwright.Join("db3", shardwright.Group{Servers: []string{"10.0.0.3:5432"}})
	_, err = m.ApplyWith(context.Background(), shardwright.ApplyOptions{IfVersion: &version}, join, shardwright.Leave("db1"))
	if errors.Is(err, shardwright.ErrVersionConflict) {
		fmt.Println("somebody else has changed the map")
	}
}
