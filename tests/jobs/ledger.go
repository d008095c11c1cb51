// A staged program (see stages.h) whose goroutines are always busy, and whose log is opened anew for each line.
package main

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	_ "net" // With cgo, this makes the program dynamic.
	"os"
	"time"
)

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

func main() {
	token, sums, wanted := make([]byte, 8), make(chan [32]byte), ""
	rand.Read(token)
	for worker := 0; worker < 3; worker++ {
		go func() {
			for {
				sums <- sha256.Sum256(make([]byte, 1<<16))
			}
		}()
	}
	for stage := 0; ; stage++ {
		log, _ := os.OpenFile("log", os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
		fmt.Fprintln(log, stage)
		log.Close()
		wanted += fmt.Sprintln(stage)
		if found, _ := os.ReadFile("log"); string(found) != wanted {
			panic("the log is " + string(found))
		}
		fmt.Printf("%x %d\n", token, stage)
		for {
			finish := exists("finish")
			if exists(fmt.Sprint("gate", stage+1)) {
				break
			} else if finish {
				fmt.Printf("%x ok\n", token)
				return
			} else if <-sums != <-sums {
				panic("the sums differ")
			}
			time.Sleep(time.Millisecond)
		}
	}
}
