#!/bin/sh
# Generates, streams, cancels and aborts. Server reflection supplies the schema.
#   examples/grpcurl.sh 127.0.0.1:50051
set -eu
target=${1:-127.0.0.1:50051}

call() { # METHOD REQUEST [grpcurl's flags]
    method=$1 request=$2
    shift 2
    grpcurl -plaintext -d "$request" "$@" "$target" "slotline.v1.InferenceService/$method"
}

question='{"chat": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}, "max_new_tokens": 24}'
echo "# generate"
call Generate "$question"

echo "# stream"
call GenerateStream "$question"

endless='{"prompt": "Once upon a time", "stopping": {"ignore_eos": true}}'

# Leaving, as Ctrl-C also does, frees the request's slots. This leaves after one message.
echo "# cancel"
call GenerateStream "$endless" | sed '/^}/q'

# Abort works from anywhere, and the call still ends well. A proxy routes both by this metadata.
echo "# abort"
id=story-$$
call GenerateStream "$endless" -H "slotline-request-id: $id" | {
    read -r first_line
    call Abort "{\"request_id\": \"$id\"}" -H "slotline-request-id: $id"
    echo "$first_line"
    cat
}

echo "# health"
call Health '{}'
