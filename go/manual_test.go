package shardwright_test

import (
	"bytes"
	"os"
	"testing"
)

func TestTheManualShowsTheExampleWhichIsShort(t *testing.T) {
	example, manual := must(os.ReadFile("examples/counter/main.go")), must(os.ReadFile("../docs/go.md"))
	if !bytes.Contains(manual, example) || bytes.Count(example, []byte("\n")) >= 50 {
		t.Fatal("docs/go.md must show the example, in under 50 lines")
	}
}
