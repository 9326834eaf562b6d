// Generates, streams, cancels and aborts.
//
//	buf generate && go mod tidy && go run . -target 127.0.0.1:50051
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "slotline/v1"
)

func main() {
	target := flag.String("target", "127.0.0.1:50051", "the server's address")
	flag.Parse()
	// Dial also builds with the gRPC of Debian 12. From 1.63 on, prefer grpc.NewClient.
	connection := must(grpc.Dial(*target, grpc.WithInsecure()))
	defer connection.Close()
	client, ctx := pb.NewInferenceServiceClient(connection), context.Background()

	question := &pb.GenerateRequest{
		Input: &pb.GenerateRequest_Chat{Chat: &pb.Chat{
			Messages: []*pb.ChatMessage{{Role: "user", Content: "Why is the sky blue?"}},
		}},
		MaxNewTokens: proto.Uint32(24),
	}
	fmt.Println("generate:", must(client.Generate(ctx, question)).Text)

	fmt.Print("stream: ")
	_, err := read(must(client.GenerateStream(ctx, question)), os.Stdout)
	fmt.Println()
	check(err)

	endless := &pb.GenerateRequest{
		Input:    &pb.GenerateRequest_Prompt{Prompt: "Once upon a time"},
		Stopping: &pb.Stopping{IgnoreEos: true},
	}

	// Cancelling frees the request's slots, through any proxy.
	cancellable, cancel := context.WithCancel(ctx)
	stream := must(client.GenerateStream(cancellable, endless))
	must(stream.Recv())
	cancel()
	_, err = read(stream, io.Discard)
	fmt.Println("cancel:", status.Code(err))

	// Abort works from anywhere, and the call still ends well. A proxy routes both by this metadata.
	id := fmt.Sprint("story-", os.Getpid())
	routed := metadata.AppendToOutgoingContext(ctx, "slotline-request-id", id)
	stream = must(client.GenerateStream(routed, endless))
	must(stream.Recv())
	aborted := must(client.Abort(routed, &pb.AbortRequest{RequestId: id})).GetAborted()
	fmt.Println("abort:", aborted, must(read(stream, io.Discard)))

	load := must(client.Health(ctx, &pb.HealthRequest{})).Load
	fmt.Println("free slots:", load.GetFreeKvSlots(), "of", load.GetTotalKvSlots())
}

// read copies the rest of a stream's text to out, and returns why it ended.
func read(stream pb.InferenceService_GenerateStreamClient, out io.Writer) (reason pb.FinishReason, err error) {
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			return reason, nil
		} else if err != nil {
			return reason, err
		}
		fmt.Fprint(out, message.Text)
		reason = message.FinishReason
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
