# Written by `python -m corral_gateway.reference > openapi.yaml`. Do not edit.
openapi: 3.2.0
info:
  title: Corral API
  version: 0.1.0
  description: |-
    Many Ollama servers behind one address.

    If the gateway has keys, send one as `Authorization: Bearer KEY` or `X-Api-Key: KEY`. The examples read it from `$KEY`. To call a gateway with `--allow-anonymous` without a key, leave that line out.

    At `/api/`, the examples of chats and embeddings use models that the reader may list. Where there is none, `llama3.2` and `all-minilm` stand in; `/api/tags` lists yours. A JSON body needs no `Content-Type`. A stream that fails after it began keeps its status 200, and ends with an error.
servers:
- url: /
  description: The gateway that this document came from
- url: http://127.0.0.1:2330
  description: A gateway on this machine
security:
- bearer: []
- apiKey: []
tags:
- name: Chats
  description: The gateway keeps the conversation, and runs a route's tools.
- name: Ollama
  description: Relayed to a server of the pool, with any further fields that it knows.
- name: OpenAI
  description: For OpenAI's SDKs, with `/v1` as the base URL. Only a relayed request keeps further fields.
- name: Anthropic
  description: For Anthropic's SDKs. Only a relayed request keeps further fields.
- name: Others
  description: Relayed to a server that has the route. If none does, the status is 501.
- name: Discovery
  description: What the pool has, told as one Ollama would.
- name: Usage
  description: Requests and tokens, from the ledger. For the whole pool, an admin key reads `GET /usage?from=&to=&by=`
    on the admin port, 2331 by default. `from` and `to` take a date, an RFC 3339 time or an age such as `7d`, and
    cover the last 30 days by default. `by` lists any of `key`, `team`, `user`, `model`, `endpoint` and `day`. Each
    of the reply's `rows` has those fields and `requests`, `prompt_tokens` and `completion_tokens`. With `format=csv`,
    the reply is CSV.
- name: Management
  description: Changes to the servers' models. Only an admin key makes one.
paths:
  /v1/chat:
    post:
      operationId: post_v1_chat
      tags:
      - Chats
      summary: Take a turn in a chat
      description: To continue a chat, send the `session_id` of its last result. The turn is stored whole before
        its result is sent, or not at all. `--no-sessions` removes this route and those under `/v1/sessions`.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ChatRequest'
            example:
              input: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ChatResult'
            text/event-stream:
              itemSchema:
                anyOf:
                - type: object
                  properties:
                    event:
                      type: string
                      enum:
                      - delta
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/Delta'
                  required:
                  - event
                  - data
                - type: object
                  properties:
                    event:
                      type: string
                      enum:
                      - result
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/ChatResult'
                  required:
                  - event
                  - data
                - type: object
                  properties:
                    event:
                      type: string
                      enum:
                      - error
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/OpenAIError'
                  required:
                  - event
                  - data
        '400':
          description: The request is not valid, or its input cannot fit the model's context.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The caller has no such chat, or no such model.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '409':
          description: The chat is in the middle of another turn.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: A model's server or an MCP server failed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The chat store or the model's servers are down, or the model's queue is full.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server, or the whole run, took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/chat \
            -H "Authorization: Bearer $KEY" \
            -d '{"input": "Why is the sky blue?"}'
      - lang: Shell
        label: Start a chat, and continue it
        source: |-
          SID=$(curl -sS http://127.0.0.1:2330/v1/chat \
            -H "Authorization: Bearer $KEY" \
            -d '{"input": "Why is the sky blue?"}' \
            | sed -n 's/.*"session_id":"\([^"]*\)".*/\1/p')
          curl http://127.0.0.1:2330/v1/chat \
            -H "Authorization: Bearer $KEY" \
            -d '{"input": "And why is it red at dusk?", "session_id": "'"$SID"'"}'
  /v1/sessions:
    get:
      operationId: get_v1_sessions
      tags:
      - Chats
      summary: List your chats
      parameters:
      - name: limit
        schema:
          type: integer
          minimum: 1
          maximum: 200
          default: 50
        in: query
      - name: cursor
        schema:
          type: string
          description: The `next_cursor` of the page before.
        in: query
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/SessionPage'
        '400':
          description: A parameter is not valid.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: Anonymous callers cannot list chats. Or the `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The chat store is unavailable. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/sessions \
            -H "Authorization: Bearer $KEY"
  /v1/sessions/{id}:
    get:
      operationId: get_v1_sessions_id
      tags:
      - Chats
      summary: Read a chat
      parameters:
      - name: id
        schema:
          type: string
          minLength: 1
          description: The chat's `session_id`. The example of `/v1/chat` leaves one in `$SID`.
        in: path
        required: true
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Session'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The caller has no such chat.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
            text/plain:
              schema:
                type: string
        '503':
          description: The chat store is unavailable. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/sessions/$SID \
            -H "Authorization: Bearer $KEY"
    patch:
      operationId: patch_v1_sessions_id
      tags:
      - Chats
      summary: Rename a chat
      parameters:
      - name: id
        schema:
          type: string
          minLength: 1
          description: The chat's `session_id`. The example of `/v1/chat` leaves one in `$SID`.
        in: path
        required: true
      requestBody:
        required: true
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/SessionPatch'
            example:
              title: The sky
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Session'
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The caller has no such chat.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
            text/plain:
              schema:
                type: string
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The chat store is unavailable. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -X PATCH http://127.0.0.1:2330/v1/sessions/$SID \
            -H "Authorization: Bearer $KEY" \
            -d '{"title": "The sky"}'
    delete:
      operationId: delete_v1_sessions_id
      tags:
      - Chats
      summary: Delete a chat
      description: It answers with the chat as it was.
      parameters:
      - name: id
        schema:
          type: string
          minLength: 1
          description: The chat's `session_id`. The example of `/v1/chat` leaves one in `$SID`.
        in: path
        required: true
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Session'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The caller has no such chat.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
            text/plain:
              schema:
                type: string
        '409':
          description: The chat is in the middle of another turn.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The chat store is unavailable. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -X DELETE http://127.0.0.1:2330/v1/sessions/$SID \
            -H "Authorization: Bearer $KEY"
  /v1/sessions/{id}/compact:
    post:
      operationId: post_v1_sessions_id_compact
      tags:
      - Chats
      summary: Summarise a chat's older turns
      description: The transcript stays readable. A compaction that fails changes nothing.
      parameters:
      - name: id
        schema:
          type: string
          minLength: 1
          description: The chat's `session_id`. The example of `/v1/chat` leaves one in `$SID`.
        in: path
        required: true
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Session'
        '400':
          description: The request has fields, or the chat's model can no longer chat.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The caller has no such chat, or no such model.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
            text/plain:
              schema:
                type: string
        '409':
          description: The chat is in the middle of another turn.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: A model's server or an MCP server failed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The chat store or the model's servers are down, or the model's queue is full.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server, or the whole run, took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -X POST http://127.0.0.1:2330/v1/sessions/$SID/compact \
            -H "Authorization: Bearer $KEY"
  /v1/agent/run:
    post:
      operationId: post_v1_agent_run
      tags:
      - Chats
      summary: Run an agent once
      description: The model may call the tools of its route's MCP servers. Nothing is stored.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/AgentRequest'
            example:
              input: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AgentResult'
            text/event-stream:
              itemSchema:
                anyOf:
                - type: object
                  properties:
                    event:
                      type: string
                      enum:
                      - delta
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/Delta'
                  required:
                  - event
                  - data
                - type: object
                  properties:
                    event:
                      type: string
                      enum:
                      - result
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/AgentResult'
                  required:
                  - event
                  - data
                - type: object
                  properties:
                    event:
                      type: string
                      enum:
                      - error
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/OpenAIError'
                  required:
                  - event
                  - data
        '400':
          description: The request is not valid, or its input cannot fit the model's context.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: A model's server or an MCP server failed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server, or the whole run, took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/agent/run \
            -H "Authorization: Bearer $KEY" \
            -d '{"input": "Why is the sky blue?"}'
  /v1/health:
    get:
      operationId: get_v1_health
      tags:
      - Chats
      summary: Check the pool
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Health'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: No server is up, and no request would start one.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Health'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/health \
            -H "Authorization: Bearer $KEY"
  /api/chat:
    post:
      operationId: post_api_chat
      tags:
      - Ollama
      summary: Answer a conversation
      description: With no messages it loads the model, or unloads it if `keep_alive` is 0.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                messages:
                  type: array
                  items:
                    $ref: '#/components/schemas/OllamaMessage'
                tools:
                  type: array
                  items:
                    $ref: '#/components/schemas/Tool'
                options:
                  $ref: '#/components/schemas/ModelOptions'
                keep_alive:
                  anyOf:
                  - type: string
                  - type: number
                  description: 'How long the model stays loaded: seconds, or a text such as `5m`.'
                stream:
                  type: boolean
                  default: true
                  description: Send the answer piece by piece.
                format:
                  anyOf:
                  - type: string
                    enum:
                    - json
                  - type: object
                  description: Answer in JSON, or to this JSON Schema.
                think:
                  anyOf:
                  - type: boolean
                  - type: string
                  description: 'For models that can reason: on, off, or a level such as `low` or `high`.'
                logprobs:
                  type: boolean
                  description: Report each token's log probability.
                top_logprobs:
                  type: integer
                  minimum: 0
                  maximum: 20
                  description: How many other tokens to report with each.
              required:
              - model
            example:
              model: llama3.2
              messages:
              - role: user
                content: Why is the sky blue?
              stream: false
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaChatReply'
            application/x-ndjson:
              itemSchema:
                anyOf:
                - $ref: '#/components/schemas/OllamaChatReply'
                - $ref: '#/components/schemas/OllamaError'
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/chat \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "messages": [{"role": "user", "content": "Why is the sky blue?"}], "stream": false}'
  /api/generate:
    post:
      operationId: post_api_generate
      tags:
      - Ollama
      summary: Answer a prompt
      description: With no prompt it loads the model, or unloads it if `keep_alive` is 0.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                prompt:
                  type: string
                system:
                  type: string
                  description: Replaces the model's system prompt.
                suffix:
                  type: string
                  description: The text after the gap, for models that fill one.
                images:
                  type: array
                  items:
                    type: string
                    contentEncoding: base64
                  description: Images, in base64.
                raw:
                  type: boolean
                  description: Use the prompt without the model's template.
                width:
                  type: integer
                  description: Of the image, for models that draw.
                height:
                  type: integer
                steps:
                  type: integer
                  description: How many steps the drawing takes.
                options:
                  $ref: '#/components/schemas/ModelOptions'
                keep_alive:
                  anyOf:
                  - type: string
                  - type: number
                  description: 'How long the model stays loaded: seconds, or a text such as `5m`.'
                stream:
                  type: boolean
                  default: true
                  description: Send the answer piece by piece.
                format:
                  anyOf:
                  - type: string
                    enum:
                    - json
                  - type: object
                  description: Answer in JSON, or to this JSON Schema.
                think:
                  anyOf:
                  - type: boolean
                  - type: string
                  description: 'For models that can reason: on, off, or a level such as `low` or `high`.'
                logprobs:
                  type: boolean
                  description: Report each token's log probability.
                top_logprobs:
                  type: integer
                  minimum: 0
                  maximum: 20
                  description: How many other tokens to report with each.
              required:
              - model
            example:
              model: llama3.2
              prompt: Why is the sky blue?
              stream: false
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaGenerateReply'
            application/x-ndjson:
              itemSchema:
                anyOf:
                - $ref: '#/components/schemas/OllamaGenerateReply'
                - $ref: '#/components/schemas/OllamaError'
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/generate \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "prompt": "Why is the sky blue?", "stream": false}'
  /api/embed:
    post:
      operationId: post_api_embed
      tags:
      - Ollama
      summary: Embed texts
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                input:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      type: string
                truncate:
                  type: boolean
                  default: true
                  description: Cut a text that is longer than the context, or else refuse it.
                dimensions:
                  type: integer
                  minimum: 1
                  description: Shorten each vector to this length.
                options:
                  $ref: '#/components/schemas/ModelOptions'
                keep_alive:
                  anyOf:
                  - type: string
                  - type: number
                  description: 'How long the model stays loaded: seconds, or a text such as `5m`.'
              required:
              - model
            example:
              model: all-minilm
              input:
              - Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  model:
                    type: string
                  embeddings:
                    type: array
                    items:
                      type: array
                      items:
                        type: number
                    description: One per text.
                  total_duration:
                    type: integer
                    description: In nanoseconds, like the other durations.
                  load_duration:
                    type: integer
                  prompt_eval_count:
                    type: integer
                    description: Tokens read.
                required:
                - model
                - embeddings
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/embed \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "all-minilm", "input": ["Why is the sky blue?"]}'
  /api/embeddings:
    post:
      operationId: post_api_embeddings
      tags:
      - Ollama
      summary: Embed one text
      description: The older form of `/api/embed`.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                prompt:
                  type: string
                options:
                  $ref: '#/components/schemas/ModelOptions'
                keep_alive:
                  anyOf:
                  - type: string
                  - type: number
                  description: 'How long the model stays loaded: seconds, or a text such as `5m`.'
              required:
              - model
            example:
              model: all-minilm
              prompt: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  embedding:
                    type: array
                    items:
                      type: number
                required:
                - embedding
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/embeddings \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "all-minilm", "prompt": "Why is the sky blue?"}'
  /v1/chat/completions:
    post:
      operationId: post_v1_chat_completions
      tags:
      - OpenAI
      summary: Answer a conversation
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                messages:
                  type: array
                  items:
                    $ref: '#/components/schemas/OpenAIMessage'
                  minItems: 1
                stream:
                  type: boolean
                  default: false
                  description: Send the answer piece by piece.
                temperature:
                  type: number
                top_p:
                  type: number
                max_tokens:
                  type: integer
                  minimum: 1
                  description: The most tokens to write.
                stop:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      type: string
                  description: Texts that end the answer.
                seed:
                  type: integer
                frequency_penalty:
                  type: number
                presence_penalty:
                  type: number
                stream_options:
                  type: object
                  properties:
                    include_usage:
                      type: boolean
                      description: End the stream with a chunk that has `usage`.
                tools:
                  type: array
                  items:
                    $ref: '#/components/schemas/Tool'
                response_format:
                  type: object
                  properties:
                    type:
                      type: string
                      enum:
                      - text
                      - json_object
                      - json_schema
                    json_schema:
                      type: object
                      properties:
                        schema:
                          type: object
                  required:
                  - type
                max_completion_tokens:
                  type: integer
                  minimum: 1
                  description: The newer name of `max_tokens`.
                reasoning_effort:
                  type: string
                  description: Such as `none`, `low` or `high`.
              required:
              - model
              - messages
            example:
              model: llama3.2
              messages:
              - role: user
                content: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ChatCompletion'
            text/event-stream:
              itemSchema:
                anyOf:
                - type: object
                  properties:
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        anyOf:
                        - $ref: '#/components/schemas/ChatCompletionChunk'
                        - $ref: '#/components/schemas/OpenAIError'
                  required:
                  - data
                - type: object
                  properties:
                    data:
                      type: string
                      enum:
                      - '[DONE]'
                  required:
                  - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/chat/completions \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "messages": [{"role": "user", "content": "Why is the sky blue?"}]}'
  /v1/completions:
    post:
      operationId: post_v1_completions
      tags:
      - OpenAI
      summary: Answer a prompt
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                prompt:
                  type: string
                suffix:
                  type: string
                stream:
                  type: boolean
                  default: false
                  description: Send the answer piece by piece.
                temperature:
                  type: number
                top_p:
                  type: number
                max_tokens:
                  type: integer
                  minimum: 1
                  description: The most tokens to write.
                stop:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      type: string
                  description: Texts that end the answer.
                seed:
                  type: integer
                frequency_penalty:
                  type: number
                presence_penalty:
                  type: number
                stream_options:
                  type: object
                  properties:
                    include_usage:
                      type: boolean
                      description: End the stream with a chunk that has `usage`.
              required:
              - model
              - prompt
            example:
              model: llama3.2
              prompt: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Completion'
            text/event-stream:
              itemSchema:
                anyOf:
                - type: object
                  properties:
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        anyOf:
                        - $ref: '#/components/schemas/Completion'
                        - $ref: '#/components/schemas/OpenAIError'
                  required:
                  - data
                - type: object
                  properties:
                    data:
                      type: string
                      enum:
                      - '[DONE]'
                  required:
                  - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/completions \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "prompt": "Why is the sky blue?"}'
  /v1/responses:
    post:
      operationId: post_v1_responses
      tags:
      - OpenAI
      summary: Make a response
      description: Ollama keeps no responses, so send the whole conversation each time.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                input:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      type: object
                      properties:
                        type:
                          type: string
                          description: Such as `message`, `reasoning`, `function_call` or `function_call_output`.
                        role:
                          type: string
                        content:
                          anyOf:
                          - type: string
                          - type: array
                            items:
                              type: object
                              properties:
                                type:
                                  type: string
                                text:
                                  type: string
                              required:
                              - type
                        call_id:
                          type: string
                        name:
                          type: string
                        arguments:
                          type: string
                instructions:
                  type: string
                  description: The system prompt.
                max_output_tokens:
                  type: integer
                  minimum: 1
                tools:
                  type: array
                  items:
                    type: object
                    properties:
                      type:
                        type: string
                        enum:
                        - function
                      name:
                        type: string
                      parameters:
                        type: object
                    required:
                    - type
                    - name
                stream:
                  type: boolean
                  default: false
                  description: Send the answer piece by piece.
                temperature:
                  type: number
                top_p:
                  type: number
              required:
              - model
              - input
            example:
              model: llama3.2
              input: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Response'
            text/event-stream:
              itemSchema:
                type: object
                properties:
                  data:
                    type: string
                    contentMediaType: application/json
                    contentSchema:
                      type: object
                      properties:
                        type:
                          type: string
                          description: The event's name. The last is `response.completed`, `response.incomplete`
                            or `error`.
                        delta:
                          type: string
                          description: More text, in `response.output_text.delta`.
                        response:
                          $ref: '#/components/schemas/Response'
                      required:
                      - type
                required:
                - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/responses \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "input": "Why is the sky blue?"}'
  /v1/embeddings:
    post:
      operationId: post_v1_embeddings
      tags:
      - OpenAI
      summary: Embed texts
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                input:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      type: string
                    minItems: 1
                dimensions:
                  type: integer
                  minimum: 1
                  description: Shorten each vector to this length.
                encoding_format:
                  type: string
                  enum:
                  - float
                  - base64
              required:
              - model
              - input
            example:
              model: all-minilm
              input:
              - Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  object:
                    type: string
                    enum:
                    - list
                  data:
                    type:
                    - array
                    - 'null'
                    items:
                      type: object
                      properties:
                        object:
                          type: string
                          enum:
                          - embedding
                        index:
                          type: integer
                        embedding:
                          anyOf:
                          - type: array
                            items:
                              type: number
                          - type: string
                      required:
                      - object
                      - index
                      - embedding
                  model:
                    type: string
                  usage:
                    $ref: '#/components/schemas/OpenAIUsage'
                required:
                - object
                - data
                - model
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/embeddings \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "all-minilm", "input": ["Why is the sky blue?"]}'
  /v1/audio/transcriptions:
    post:
      operationId: post_v1_audio_transcriptions
      tags:
      - OpenAI
      summary: Write down speech
      description: The model must be one that can hear.
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                file:
                  type: string
                  format: binary
                  description: The recording.
                language:
                  type: string
                prompt:
                  type: string
                  description: Words that the recording may hold.
                response_format:
                  type: string
                  enum:
                  - json
                  - text
                stream:
                  type: boolean
                  description: For OpenAI-style servers that can stream a transcript.
              required:
              - model
              - file
            example:
              model: gemma4
              file: '@speech.wav'
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  text:
                    type: string
                required:
                - text
            text/plain:
              schema:
                type: string
            text/event-stream:
              itemSchema:
                type: object
                properties:
                  data:
                    type: string
                    description: As the server sent it.
                required:
                - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/audio/transcriptions \
            -H "Authorization: Bearer $KEY" \
            -F model=gemma4 \
            -F file=@speech.wav
  /v1/models:
    get:
      operationId: get_v1_models
      tags:
      - OpenAI
      summary: List models
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  object:
                    type: string
                    enum:
                    - list
                  data:
                    type: array
                    items:
                      $ref: '#/components/schemas/OpenAIModel'
                required:
                - object
                - data
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/models \
            -H "Authorization: Bearer $KEY"
  /v1/models/{model}:
    get:
      operationId: get_v1_models_model
      tags:
      - OpenAI
      summary: Look up a model
      parameters:
      - name: model
        schema:
          type: string
          minLength: 1
          description: A model of the pool, or the name of a route.
        in: path
        required: true
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIModel'
        '400':
          description: The name is malformed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
            text/plain:
              schema:
                type: string
        '503':
          description: The gateway has no config yet.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/models/llama3.2 \
            -H "Authorization: Bearer $KEY"
  /v1/messages:
    post:
      operationId: post_v1_messages
      tags:
      - Anthropic
      summary: Answer a conversation
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                messages:
                  type: array
                  items:
                    type: object
                    properties:
                      role:
                        type: string
                        enum:
                        - user
                        - assistant
                      content:
                        anyOf:
                        - type: string
                        - type: array
                          items:
                            $ref: '#/components/schemas/ContentBlock'
                    required:
                    - role
                    - content
                  minItems: 1
                max_tokens:
                  type: integer
                  minimum: 1
                  description: The most tokens to write.
                system:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      $ref: '#/components/schemas/ContentBlock'
                tools:
                  type: array
                  items:
                    type: object
                    properties:
                      name:
                        type: string
                      description:
                        type: string
                      input_schema:
                        type: object
                    required:
                    - name
                stream:
                  type: boolean
                  default: false
                  description: Send the answer piece by piece.
                temperature:
                  type: number
                top_p:
                  type: number
                top_k:
                  type: integer
                stop_sequences:
                  type: array
                  items:
                    type: string
                thinking:
                  type: object
                  properties:
                    type:
                      type: string
                      enum:
                      - enabled
                      - adaptive
                      - disabled
                  required:
                  - type
                output_config:
                  type: object
                  properties:
                    effort:
                      type: string
                      description: Such as `low` or `high`.
                    format:
                      type: object
                      properties:
                        type:
                          type: string
                          enum:
                          - json_schema
                        schema:
                          type: object
                      required:
                      - type
                      - schema
              required:
              - model
              - messages
              - max_tokens
            example:
              model: llama3.2
              messages:
              - role: user
                content: Why is the sky blue?
              max_tokens: 32
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicMessage'
            text/event-stream:
              itemSchema:
                anyOf:
                - type: object
                  properties:
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        type: object
                        properties:
                          type:
                            type: string
                            description: 'The event''s name: `message_start`, then such as `content_block_delta`,
                              then `message_stop`.'
                          message:
                            $ref: '#/components/schemas/AnthropicMessage'
                          content_block:
                            $ref: '#/components/schemas/ContentBlock'
                          delta:
                            type: object
                            properties:
                              text:
                                type: string
                              thinking:
                                type: string
                              partial_json:
                                type: string
                              stop_reason:
                                type:
                                - string
                                - 'null'
                        required:
                        - type
                  required:
                  - data
                - type: object
                  properties:
                    event:
                      type: string
                      enum:
                      - error
                    data:
                      type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/AnthropicError'
                  required:
                  - event
                  - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/messages \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 32}'
  /v1/messages/count_tokens:
    post:
      operationId: post_v1_messages_count_tokens
      tags:
      - Anthropic
      summary: Estimate a prompt's tokens
      description: The gateway estimates from the text's length, and runs no model.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                messages:
                  type: array
                  items:
                    type: object
                    properties:
                      role:
                        type: string
                        enum:
                        - user
                        - assistant
                      content:
                        anyOf:
                        - type: string
                        - type: array
                          items:
                            $ref: '#/components/schemas/ContentBlock'
                    required:
                    - role
                    - content
                  minItems: 1
                system:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      $ref: '#/components/schemas/ContentBlock'
                tools:
                  type: array
                  items:
                    type: object
                    properties:
                      name:
                        type: string
                      description:
                        type: string
                      input_schema:
                        type: object
                    required:
                    - name
              required:
              - model
              - messages
            example:
              model: llama3.2
              messages:
              - role: user
                content: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  input_tokens:
                    type: integer
                required:
                - input_tokens
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
        '503':
          description: The gateway has no config yet.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/AnthropicError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/messages/count_tokens \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "messages": [{"role": "user", "content": "Why is the sky blue?"}]}'
  /v1/images/generations:
    post:
      operationId: post_v1_images_generations
      tags:
      - Others
      summary: Draw an image
      description: The model must be one that can draw.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                prompt:
                  type: string
                size:
                  type: string
                  description: Such as `1024x1024`.
                seed:
                  type: integer
                stream:
                  type: boolean
                  default: false
                  description: Send the answer piece by piece.
              required:
              - model
              - prompt
            example:
              model: x/flux2-klein
              prompt: A horse in a meadow
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Images'
            text/event-stream:
              itemSchema:
                type: object
                properties:
                  data:
                    type: string
                    contentMediaType: application/json
                    contentSchema:
                      type: object
                      properties:
                        type:
                          type: string
                          description: Ends in `.completed` for a finished image.
                        b64_json:
                          type: string
                required:
                - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/images/generations \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "x/flux2-klein", "prompt": "A horse in a meadow"}'
  /v1/images/edits:
    post:
      operationId: post_v1_images_edits
      tags:
      - Others
      summary: Change an image
      description: Ollama takes this JSON. A form with the file in `image`, as OpenAI takes it, is relayed too.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                prompt:
                  type: string
                image:
                  type: string
                  description: A `data:` URL in base64.
                size:
                  type: string
                  description: Such as `1024x1024`.
                seed:
                  type: integer
                stream:
                  type: boolean
                  default: false
                  description: Send the answer piece by piece.
              required:
              - model
              - prompt
              - image
            example:
              model: x/flux2-klein
              prompt: Add a fence
              image: data:image/png;base64,iVBORw0K
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Images'
            text/event-stream:
              itemSchema:
                type: object
                properties:
                  data:
                    type: string
                    contentMediaType: application/json
                    contentSchema:
                      type: object
                      properties:
                        type:
                          type: string
                          description: Ends in `.completed` for a finished image.
                        b64_json:
                          type: string
                required:
                - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/images/edits \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "x/flux2-klein", "prompt": "Add a fence", "image": "data:image/png;base64,iVBORw0K"}'
  /v1/audio/speech:
    post:
      operationId: post_v1_audio_speech
      tags:
      - Others
      summary: Read a text aloud
      description: The audio is passed on as it comes. If it breaks off, the connection is cut.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                input:
                  type: string
                voice:
                  type: string
                instructions:
                  type: string
                  description: How to speak.
                response_format:
                  type: string
                  description: Such as `mp3` or `wav`.
                stream_format:
                  type: string
                  enum:
                  - audio
                  - sse
              required:
              - model
              - input
            example:
              model: kokoro
              input: Good morning.
              response_format: wav
      responses:
        '200':
          description: OK
          content:
            audio/*:
              schema:
                type: string
                format: binary
            application/octet-stream:
              schema:
                type: string
                format: binary
            text/event-stream:
              itemSchema:
                type: object
                properties:
                  data:
                    type: string
                    description: As the server sent it.
                required:
                - data
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/audio/speech \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "kokoro", "input": "Good morning.", "response_format": "wav"}'
  /v1/audio/translations:
    post:
      operationId: post_v1_audio_translations
      tags:
      - Others
      summary: Write down speech in English
      description: The model must be one that can hear.
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                file:
                  type: string
                  format: binary
                  description: The recording.
                prompt:
                  type: string
                  description: Words that the text may hold.
                response_format:
                  type: string
                  enum:
                  - json
                  - text
              required:
              - model
              - file
            example:
              model: whisper
              file: '@speech.wav'
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  text:
                    type: string
                required:
                - text
            text/plain:
              schema:
                type: string
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/audio/translations \
            -H "Authorization: Bearer $KEY" \
            -F model=whisper \
            -F file=@speech.wav
  /v1/responses/compact:
    post:
      operationId: post_v1_responses_compact
      tags:
      - Others
      summary: Shorten a conversation
      description: Send the reply's `output` as the `input` of the next response.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                input:
                  anyOf:
                  - type: string
                  - type: array
                    items:
                      type: object
                instructions:
                  type: string
              required:
              - model
            example:
              model: gpt-oss
              input:
              - role: user
                content: Why is the sky blue?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  object:
                    type: string
                  output:
                    type: array
                    items:
                      type: object
                  id:
                    type: string
                  usage:
                    type: object
                    properties:
                      input_tokens:
                        type: integer
                      output_tokens:
                        type: integer
                required:
                - object
                - output
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/responses/compact \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "gpt-oss", "input": [{"role": "user", "content": "Why is the sky blue?"}]}'
  /v1/systemone:
    post:
      operationId: post_v1_systemone
      tags:
      - Others
      summary: Decide questions about a state
      description: For models with the capability `decision`.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                state:
                  anyOf:
                  - type: string
                  - type: object
                  - type: array
                    items: {}
                questions:
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      type:
                        type: string
                        description: '`noul` for yes or no, `choice` or `score`.'
                      instructions:
                        anyOf:
                        - type: string
                        - type: object
                        - type: array
                          items: {}
                      criteria:
                        anyOf:
                        - type: object
                        - type: array
                          items:
                            type: string
                        description: The choices, or the scores from low to high.
                    required:
                    - type
                    - instructions
                images:
                  type: array
                  items:
                    type: string
                  description: In base64.
              required:
              - model
              - state
              - questions
            example:
              model: clef
              state: The gate is open.
              questions:
                escape:
                  type: noul
                  instructions: Can the horse get out?
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  model:
                    type: string
                  answers:
                    type: object
                    additionalProperties:
                      type: object
                      properties:
                        type:
                          type: string
                      required:
                      - type
                  usage:
                    type: object
                    properties:
                      input_tokens:
                        type: integer
                      output_tokens:
                        type: integer
                required:
                - model
                - answers
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '500':
          description: A server failed with this status, and no other could answer. The message is the server's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '501':
          description: No server that has the model can serve this route with it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '502':
          description: The servers that were tried broke off or sent a malformed reply.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The model's servers are down, or its queue is full. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '504':
          description: A server took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/systemone \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "clef", "state": "The gate is open.", "questions": {"escape": {"type": "noul", "instructions": "Can the horse get out?"}}}'
  /api/tags:
    get:
      operationId: get_api_tags
      tags:
      - Discovery
      summary: List models
      description: Each model and route that the key may use, once, newest first.
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  models:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                        model:
                          type: string
                          description: The same as `name`.
                        modified_at:
                          type: string
                        size:
                          type: integer
                          description: In bytes.
                        digest:
                          type: string
                        details:
                          $ref: '#/components/schemas/ModelDetails'
                      required:
                      - name
                      - model
                required:
                - models
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/tags \
            -H "Authorization: Bearer $KEY"
    head:
      operationId: head_api_tags
      tags:
      - Discovery
      summary: List models
      description: Each model and route that the key may use, once, newest first.
      responses:
        '200':
          description: OK
        '401':
          description: The key is wrong, or one is needed.
        '403':
          description: The `Origin` or the `Host` is not allowed.
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -I http://127.0.0.1:2330/api/tags \
            -H "Authorization: Bearer $KEY"
  /api/ps:
    get:
      operationId: get_api_ps
      tags:
      - Discovery
      summary: List loaded models
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  models:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                        model:
                          type: string
                          description: The same as `name`.
                        size:
                          type: integer
                          description: In bytes.
                        digest:
                          type: string
                        details:
                          $ref: '#/components/schemas/ModelDetails'
                        size_vram:
                          type: integer
                        context_length:
                          type: integer
                        expires_at:
                          type: string
                      required:
                      - name
                      - model
                required:
                - models
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/ps \
            -H "Authorization: Bearer $KEY"
  /api/show:
    post:
      operationId: post_api_show
      tags:
      - Discovery
      summary: Describe a model
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: A model of the pool, or the name of a route.
                verbose:
                  type: boolean
                  description: Include the long lists, such as the vocabulary.
              required:
              - model
            example:
              model: llama3.2
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  capabilities:
                    type: array
                    items:
                      type: string
                    description: Such as `completion`, `tools` or `embedding`.
                  details:
                    $ref: '#/components/schemas/ModelDetails'
                  model_info:
                    type:
                    - object
                    - 'null'
                    description: The metadata of the weights.
                  template:
                    type: string
                  parameters:
                    type: string
                  modelfile:
                    type: string
                  modified_at:
                    type: string
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The server that has the model did not answer.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/show \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2"}'
  /api/version:
    get:
      operationId: get_api_version
      tags:
      - Discovery
      summary: Get Ollama's version
      description: The lowest version in the pool, unless `--ollama-version` sets one.
      security: []
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  version:
                    type: string
                required:
                - version
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: curl http://127.0.0.1:2330/api/version
    head:
      operationId: head_api_version
      tags:
      - Discovery
      summary: Get Ollama's version
      description: The lowest version in the pool, unless `--ollama-version` sets one.
      security: []
      responses:
        '200':
          description: OK
        '401':
          description: The key is wrong, or one is needed.
        '403':
          description: The `Origin` or the `Host` is not allowed.
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: curl -I http://127.0.0.1:2330/api/version
  /:
    get:
      operationId: get
      tags:
      - Discovery
      summary: Check that the gateway answers
      security: []
      responses:
        '200':
          description: OK
          content:
            text/plain:
              schema:
                type: string
                enum:
                - Ollama is running
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: curl http://127.0.0.1:2330/
    head:
      operationId: head
      tags:
      - Discovery
      summary: Check that the gateway answers
      security: []
      responses:
        '200':
          description: OK
        '401':
          description: The key is wrong, or one is needed.
        '403':
          description: The `Origin` or the `Host` is not allowed.
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: curl -I http://127.0.0.1:2330/
  /api/:
    get:
      operationId: get_api
      tags:
      - Discovery
      summary: Read this reference
      security: []
      responses:
        '200':
          description: OK
          content:
            text/html:
              schema:
                type: string
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: curl http://127.0.0.1:2330/api/
  /api/openapi.yaml:
    get:
      operationId: get_api_openapi_yaml
      tags:
      - Discovery
      summary: Get this reference as OpenAPI
      security: []
      responses:
        '200':
          description: OK
          content:
            application/yaml:
              schema: {}
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: curl http://127.0.0.1:2330/api/openapi.yaml
  /v1/usage:
    get:
      operationId: get_v1_usage
      tags:
      - Usage
      summary: Get your usage and budgets
      description: What this key has used, and what is left of each budget that applies to it. For a key with `userHeader`,
        it is the usage of the person whom that header names.
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                type: object
                properties:
                  key:
                    type: string
                    description: The caller's name.
                  team:
                    type: string
                  user:
                    type:
                    - string
                    - 'null'
                    description: Null if the key names no people. Empty for the shared person.
                  today:
                    $ref: '#/components/schemas/UsageSums'
                  this_month:
                    $ref: '#/components/schemas/UsageSums'
                  budgets:
                    type: array
                    items:
                      $ref: '#/components/schemas/Budget'
                required:
                - key
                - team
                - user
                - today
                - this_month
                - budgets
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '403':
          description: The `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '404':
          description: The gateway keeps no usage.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '429':
          description: The key has too many of these requests open. See `Retry-After`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
        '503':
          description: The ledger is away.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OpenAIError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/v1/usage \
            -H "Authorization: Bearer $KEY"
  /api/pull:
    post:
      operationId: post_api_pull
      tags:
      - Management
      summary: Pull a model
      description: Onto every Ollama server that could serve it. For a route, each backend's model goes to the servers
        that the backend selects and that lack it. With no admin key, it succeeds at once if the caller may use
        the name and the pool serves it.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: Its name in a registry.
                insecure:
                  type: boolean
                  description: Allow a registry without TLS.
                stream:
                  type: boolean
                  default: true
                  description: Send the answer piece by piece.
              required:
              - model
            example:
              model: llama3.2
              stream: false
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Progress'
            application/x-ndjson:
              itemSchema:
                anyOf:
                - $ref: '#/components/schemas/Progress'
                - $ref: '#/components/schemas/OllamaError'
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The key is not an admin key, or may not use this name. Or the `Origin` or the `Host` is not
            allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: Every server failed with this status, as Ollama does when a registry lacks the model.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The change failed on some servers. The message names them.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The servers are down.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: The servers took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/pull \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "llama3.2", "stream": false}'
  /api/create:
    post:
      operationId: post_api_create
      tags:
      - Management
      summary: Create a model
      description: With `from`, on every server that has that base. If none has, they pull it. With `files`, on
        every server that takes uploads and could serve the model.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
                  description: The new name.
                from:
                  type: string
                  description: The base. This or `files` is needed.
                files:
                  type: object
                  additionalProperties:
                    type: string
                    pattern: ^sha256[:-][0-9a-fA-F]{64}$
                  description: The digests of uploaded weights, by file name.
                adapters:
                  type: object
                  additionalProperties:
                    type: string
                    pattern: ^sha256[:-][0-9a-fA-F]{64}$
                  description: The same for a LoRA adapter.
                system:
                  type: string
                template:
                  type: string
                parameters:
                  $ref: '#/components/schemas/ModelOptions'
                messages:
                  type: array
                  items:
                    $ref: '#/components/schemas/OllamaMessage'
                stream:
                  type: boolean
                  default: true
                  description: Send the answer piece by piece.
              required:
              - model
            example:
              model: brief
              from: llama3.2
              system: Be brief.
              stream: false
      responses:
        '200':
          description: OK
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Progress'
            application/x-ndjson:
              itemSchema:
                anyOf:
                - $ref: '#/components/schemas/Progress'
                - $ref: '#/components/schemas/OllamaError'
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The key is not an admin key, or may not use this name. Or the `Origin` or the `Host` is not
            allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '409':
          description: A server would keep another model under the new name.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: Every server failed with this status, as Ollama does when a registry lacks the model.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The change failed on some servers. The message names them.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The servers are down.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: The servers took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/create \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "brief", "from": "llama3.2", "system": "Be brief.", "stream": false}'
  /api/copy:
    post:
      operationId: post_api_copy
      tags:
      - Management
      summary: Copy a model
      description: On every server that has it.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                source:
                  type: string
                  minLength: 1
                destination:
                  type: string
                  minLength: 1
              required:
              - source
              - destination
            example:
              source: llama3.2
              destination: spare
      responses:
        '200':
          description: OK
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The key is not an admin key, or may not use this name. Or the `Origin` or the `Host` is not
            allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '409':
          description: A server would keep another model under the new name.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: Every server failed with this status, as Ollama does when a registry lacks the model.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The change failed on some servers. The message names them.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The servers are down.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: The servers took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl http://127.0.0.1:2330/api/copy \
            -H "Authorization: Bearer $KEY" \
            -d '{"source": "llama3.2", "destination": "spare"}'
  /api/delete:
    delete:
      operationId: delete_api_delete
      tags:
      - Management
      summary: Delete a model
      description: From every server that has it, unless a route uses it.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                model:
                  type: string
                  minLength: 1
              required:
              - model
            example:
              model: spare
      responses:
        '200':
          description: OK
        '400':
          description: The request is not valid. The message says why.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The key is not an admin key, or `--allow-delete` is not set. Or the `Origin` or the `Host`
            is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The pool has no such model, or the key may not use it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '409':
          description: A route uses the model. The message names it.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '413':
          description: The body is too large.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '415':
          description: '`Content-Encoding` is neither gzip nor zstd.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: Every server failed with this status, as Ollama does when a registry lacks the model.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: The change failed on some servers. The message names them.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The servers are down.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: The servers took too long.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -X DELETE http://127.0.0.1:2330/api/delete \
            -H "Authorization: Bearer $KEY" \
            -d '{"model": "spare"}'
  /api/push:
    post:
      operationId: post_api_push
      tags:
      - Management
      summary: Push a model (refused)
      description: Each server signs with its own key, so push from one of them.
      responses:
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The key is not an admin key, or may not use this name. Or the `Origin` or the `Host` is not
            allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '501':
          description: The gateway does not push.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -X POST http://127.0.0.1:2330/api/push \
            -H "Authorization: Bearer $KEY"
  /api/blobs/{digest}:
    post:
      operationId: post_api_blobs_digest
      tags:
      - Management
      summary: Upload a file
      description: For `/api/create`. It may be of any size, and is streamed to the servers that are up and lack
        it. `HEAD` gives 404 while there is such a server, and otherwise 200.
      parameters:
      - name: digest
        schema:
          type: string
          pattern: ^sha256[:-][0-9a-fA-F]{64}$
        in: path
        required: true
      requestBody:
        required: true
        content:
          application/octet-stream:
            schema:
              type: string
              format: binary
              description: The file.
      responses:
        '201':
          description: Created
        '200':
          description: Every server that is up has the file already.
        '400':
          description: The digest is malformed or not the file's, the file stopped arriving, or the pool has no
            Ollama server.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '401':
          description: The key is wrong, or one is needed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '403':
          description: The key is not an admin key. Or the `Origin` or the `Host` is not allowed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '404':
          description: The path is not this route's.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
            text/plain:
              schema:
                type: string
        '415':
          description: The file has a `Content-Encoding`.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '500':
          description: Every server failed with this status, as Ollama does when its disk is full.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '502':
          description: Some servers failed.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '503':
          description: The servers are down.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
        '504':
          description: The servers have stalled.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/OllamaError'
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -X POST http://127.0.0.1:2330/api/blobs/sha256:$(sha256sum model.gguf | cut -c -64) \
            -H "Authorization: Bearer $KEY" \
            -T model.gguf
    head:
      operationId: head_api_blobs_digest
      tags:
      - Management
      summary: Check for a file
      description: Succeeds if an upload would have nowhere to go, as every server that is up has the file.
      parameters:
      - name: digest
        schema:
          type: string
          pattern: ^sha256[:-][0-9a-fA-F]{64}$
        in: path
        required: true
      responses:
        '200':
          description: OK
        '400':
          description: The digest is malformed, or the pool has no Ollama server.
        '401':
          description: The key is wrong, or one is needed.
        '403':
          description: The key is not an admin key. Or the `Origin` or the `Host` is not allowed.
        '404':
          description: Some server lacks the file.
        '500':
          description: Every server failed with this status, as Ollama does when its disk is full.
        '502':
          description: Some servers failed.
        '503':
          description: The servers are down.
        '504':
          description: The servers have stalled.
      x-codeSamples:
      - lang: Shell
        label: cURL
        source: |-
          curl -I http://127.0.0.1:2330/api/blobs/sha256:$(sha256sum model.gguf | cut -c -64) \
            -H "Authorization: Bearer $KEY"
components:
  securitySchemes:
    bearer:
      type: http
      scheme: bearer
    apiKey:
      type: apiKey
      in: header
      name: X-Api-Key
  schemas:
    AgentRequest:
      additionalProperties: false
      properties:
        input:
          description: What the user says.
          minLength: 1
          type: string
        stream:
          default: false
          description: 'Answer in server-sent events: any `delta`s, then one `result` or `error`.'
          type: boolean
        model:
          anyOf:
          - minLength: 1
            type: string
          - type: 'null'
          default: null
          description: 'Without it: the chat''s own, else the default route, else `--default-model`, else a chat
            model of the pool.'
        max_steps:
          anyOf:
          - minimum: 1
            type: integer
          - type: 'null'
          default: null
          description: Lowers the route's `agent.maxSteps`.
      required:
      - input
      type: object
    AgentResult:
      properties:
        output:
          description: The model's answer.
          type: string
        model:
          description: The model or route that answered.
          type: string
        usage:
          allOf:
          - $ref: '#/components/schemas/Usage'
        done_reason:
          description: '`length` if the answer was stopped by the end of the context or by `num_predict`.'
          enum:
          - stop
          - length
          type: string
        steps:
          description: The tool calls, in order.
          items:
            allOf:
            - $ref: '#/components/schemas/AgentStep'
          type: array
      required:
      - output
      - model
      - usage
      - done_reason
      - steps
      type: object
    AgentStep:
      properties:
        tool:
          type: string
        arguments:
          additionalProperties: true
          type: object
        result:
          description: What the model was told, also when the tool failed.
          type: string
      required:
      - tool
      - arguments
      - result
      type: object
    AnthropicError:
      type: object
      properties:
        type:
          type: string
          enum:
          - error
        error:
          type: object
          properties:
            type:
              type: string
            message:
              type: string
              description: The cause.
          required:
          - type
          - message
        request_id:
          type: string
      required:
      - type
      - error
    AnthropicMessage:
      type: object
      properties:
        id:
          type: string
        type:
          type: string
          enum:
          - message
        role:
          type: string
          enum:
          - assistant
        model:
          type: string
        content:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/ContentBlock'
        usage:
          type: object
          properties:
            input_tokens:
              type: integer
            output_tokens:
              type: integer
          required:
          - input_tokens
          - output_tokens
        stop_reason:
          type:
          - string
          - 'null'
      required:
      - id
      - type
      - role
      - model
      - content
      - usage
    Budget:
      type: object
      properties:
        scope:
          type: string
          enum:
          - key
          - team
          - user
        period:
          type: string
          enum:
          - day
          - month
        tokens:
          type: integer
          description: The budget, for prompts and answers together.
        used:
          type: integer
          description: By all who share the budget.
        left:
          type: integer
          minimum: 0
        resets_at:
          type: string
          format: date-time
      required:
      - scope
      - period
      - tokens
      - used
      - left
      - resets_at
    ChatCompletion:
      type: object
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            properties:
              index:
                type: integer
              message:
                $ref: '#/components/schemas/OpenAIMessage'
              finish_reason:
                type:
                - string
                - 'null'
            required:
            - index
            - message
        usage:
          anyOf:
          - $ref: '#/components/schemas/OpenAIUsage'
          - type: 'null'
      required:
      - id
      - object
      - created
      - model
      - choices
    ChatCompletionChunk:
      type: object
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            properties:
              index:
                type: integer
              delta:
                $ref: '#/components/schemas/OpenAIMessage'
              finish_reason:
                type:
                - string
                - 'null'
            required:
            - index
            - delta
        usage:
          anyOf:
          - $ref: '#/components/schemas/OpenAIUsage'
          - type: 'null'
      required:
      - id
      - object
      - created
      - model
      - choices
    ChatRequest:
      additionalProperties: false
      properties:
        input:
          description: What the user says.
          minLength: 1
          type: string
        stream:
          default: false
          description: 'Answer in server-sent events: any `delta`s, then one `result` or `error`.'
          type: boolean
        model:
          anyOf:
          - minLength: 1
            type: string
          - type: 'null'
          default: null
          description: 'Without it: the chat''s own, else the default route, else `--default-model`, else a chat
            model of the pool.'
        session_id:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: The chat to go on with. Without it, a new one.
        system:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: The system prompt, kept for later turns.
      required:
      - input
      type: object
    ChatResult:
      properties:
        output:
          description: The model's answer.
          type: string
        model:
          description: The model or route that answered.
          type: string
        usage:
          allOf:
          - $ref: '#/components/schemas/Usage'
        done_reason:
          description: '`length` if the answer was stopped by the end of the context or by `num_predict`.'
          enum:
          - stop
          - length
          type: string
        session_id:
          description: Send it with the next turn.
          type: string
        title:
          type: string
        context:
          allOf:
          - $ref: '#/components/schemas/Context'
      required:
      - output
      - model
      - usage
      - done_reason
      - session_id
      - title
      - context
      type: object
    Completion:
      type: object
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            properties:
              index:
                type: integer
              text:
                type: string
              finish_reason:
                type:
                - string
                - 'null'
            required:
            - index
            - text
        usage:
          anyOf:
          - $ref: '#/components/schemas/OpenAIUsage'
          - type: 'null'
      required:
      - id
      - object
      - created
      - model
      - choices
    ContentBlock:
      type: object
      properties:
        type:
          type: string
          description: Such as `text`, `image`, `thinking`, `tool_use` or `tool_result`.
        text:
          type: string
        thinking:
          type: string
        id:
          type: string
          description: Of a tool call.
        name:
          type: string
          description: Of the tool.
        input:
          type:
          - object
          - 'null'
          description: The tool's arguments.
        tool_use_id:
          type: string
          description: The call that a result answers.
      required:
      - type
    Context:
      description: How full the model's context is.
      properties:
        tokens:
          description: The last turn's prompt and answer. After a compaction, an estimate.
          type: integer
        limit:
          description: The context that the model runs with, in tokens.
          type: integer
        percent:
          description: '`tokens` as a share of `limit`.'
          type: number
        compactions:
          description: How often older turns have been summarised.
          type: integer
      required:
      - tokens
      - limit
      - percent
      - compactions
      type: object
    Delta:
      description: The data of a `delta` event.
      properties:
        text:
          description: The next part of the answer.
          type: string
      required:
      - text
      type: object
    Health:
      properties:
        status:
          description: '`degraded` if a server or the chat store fails, or all servers drain; `down`, with 503,
            if no server is up and no request would start one.'
          enum:
          - ok
          - degraded
          - down
          type: string
        version:
          description: Corral's version.
          type: string
        servers:
          allOf:
          - $ref: '#/components/schemas/ServerCounts'
        models:
          description: How many models and routes the caller may use.
          type: integer
        store_problem:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: Why chats fail. Absent while they work.
      required:
      - status
      - version
      - servers
      - models
      type: object
    Images:
      type: object
      properties:
        created:
          type: integer
        data:
          type: array
          items:
            type: object
            properties:
              b64_json:
                type: string
                description: The image, in base64.
              url:
                type: string
        usage:
          type: object
          properties:
            input_tokens:
              type: integer
            output_tokens:
              type: integer
      required:
      - created
      - data
    ModelDetails:
      type: object
      properties:
        format:
          type: string
        family:
          type: string
        families:
          type:
          - array
          - 'null'
          items:
            type: string
        parameter_size:
          type: string
        quantization_level:
          type: string
    ModelOptions:
      type: object
      properties:
        temperature:
          type: number
          description: Higher values give more varied text.
        top_p:
          type: number
        top_k:
          type: integer
        min_p:
          type: number
        repeat_penalty:
          type: number
        seed:
          type: integer
        stop:
          type: array
          items:
            type: string
          description: Texts that end the answer.
        num_predict:
          type: integer
          description: The most tokens to write; -1 for no limit.
        num_ctx:
          type: integer
          description: The context length. Another value than the loaded one reloads the model.
      description: Any of Ollama's options. Those that a route fixes win.
    OllamaChatReply:
      type: object
      properties:
        model:
          type: string
        created_at:
          type: string
        done:
          type: boolean
          description: True on a stream's last line.
        message:
          $ref: '#/components/schemas/OllamaMessage'
        done_reason:
          type: string
          description: Such as `stop`, `length`, `load` or `unload`.
        total_duration:
          type: integer
          description: In nanoseconds, like the other durations.
        load_duration:
          type: integer
        prompt_eval_count:
          type: integer
          description: Tokens read.
        prompt_eval_duration:
          type: integer
        eval_count:
          type: integer
          description: Tokens written.
        eval_duration:
          type: integer
        logprobs:
          type: array
          items:
            type: object
      required:
      - model
      - created_at
      - done
      - message
    OllamaError:
      type: object
      properties:
        error:
          type: string
          description: The cause.
      required:
      - error
    OllamaGenerateReply:
      type: object
      properties:
        model:
          type: string
        created_at:
          type: string
        done:
          type: boolean
          description: True on a stream's last line.
        response:
          type: string
        thinking:
          type: string
        context:
          type: array
          items:
            type: integer
        completed:
          type: integer
          description: The steps done, while a model draws.
        total:
          type: integer
        image:
          type: string
          description: What it drew, in base64.
        done_reason:
          type: string
          description: Such as `stop`, `length`, `load` or `unload`.
        total_duration:
          type: integer
          description: In nanoseconds, like the other durations.
        load_duration:
          type: integer
        prompt_eval_count:
          type: integer
          description: Tokens read.
        prompt_eval_duration:
          type: integer
        eval_count:
          type: integer
          description: Tokens written.
        eval_duration:
          type: integer
        logprobs:
          type: array
          items:
            type: object
      required:
      - model
      - created_at
      - done
      - response
    OllamaMessage:
      type: object
      properties:
        role:
          type: string
          description: '`system`, `user`, `assistant` or `tool`.'
        content:
          type: string
        thinking:
          type: string
          description: The model's reasoning.
        images:
          type: array
          items:
            type: string
            contentEncoding: base64
          description: Images, in base64.
        tool_calls:
          type: array
          items:
            type: object
            properties:
              function:
                type: object
                properties:
                  name:
                    type: string
                  arguments:
                    type:
                    - object
                    - 'null'
                  index:
                    type: integer
                required:
                - name
              id:
                type: string
            required:
            - function
        tool_name:
          type: string
          description: The tool that a `tool` message comes from.
      required:
      - role
    OpenAIError:
      type: object
      properties:
        error:
          type: object
          properties:
            message:
              type: string
              description: The cause.
            type:
              type: string
              description: Such as `invalid_request_error`.
            param:
              type:
              - string
              - 'null'
            code:
              type:
              - string
              - integer
              - 'null'
          required:
          - message
          - type
      required:
      - error
    OpenAIMessage:
      type: object
      properties:
        role:
          type: string
          description: '`system`, `user`, `assistant` or `tool`.'
        content:
          anyOf:
          - type:
            - string
            - 'null'
          - type: array
            items:
              type: object
              properties:
                type:
                  type: string
                  description: Such as `text` or `image_url`.
                text:
                  type: string
                image_url:
                  anyOf:
                  - type: string
                  - type: object
              required:
              - type
        reasoning:
          type: string
          description: The model's reasoning.
        tool_calls:
          type: array
          items:
            type: object
            properties:
              id:
                type: string
              type:
                type: string
              function:
                type: object
                properties:
                  name:
                    type: string
                  arguments:
                    type: string
                    description: JSON, as a text.
        tool_call_id:
          type: string
          description: The call that a `tool` message answers.
    OpenAIModel:
      type: object
      properties:
        id:
          type: string
        object:
          type: string
          enum:
          - model
        created:
          type: integer
        owned_by:
          type: string
      required:
      - id
      - object
      - created
      - owned_by
    OpenAIUsage:
      type: object
      properties:
        prompt_tokens:
          type: integer
        total_tokens:
          type: integer
        completion_tokens:
          type: integer
      required:
      - prompt_tokens
      - total_tokens
    Progress:
      type: object
      properties:
        status:
          type: string
          description: The step. The last is `success`.
        digest:
          type: string
          description: The layer that is being fetched.
        total:
          type: integer
          description: Its size in bytes.
        completed:
          type: integer
          description: The mean of what the servers have of it.
      required:
      - status
    Response:
      type: object
      properties:
        id:
          type: string
        object:
          type: string
          enum:
          - response
        status:
          type: string
          description: '`incomplete` if the token limit or the context ended the answer.'
        model:
          type: string
        output:
          type: array
          items:
            type: object
            properties:
              type:
                type: string
                description: Such as `message`, `reasoning`, `function_call` or `function_call_output`.
              role:
                type: string
              content:
                anyOf:
                - type: string
                - type: array
                  items:
                    type: object
                    properties:
                      type:
                        type: string
                      text:
                        type: string
                    required:
                    - type
              call_id:
                type: string
              name:
                type: string
              arguments:
                type: string
        usage:
          type:
          - object
          - 'null'
          properties:
            input_tokens:
              type: integer
            output_tokens:
              type: integer
            total_tokens:
              type: integer
      required:
      - id
      - object
      - status
      - model
      - output
    ServerCounts:
      properties:
        up:
          type: integer
        total:
          type: integer
      required:
      - up
      - total
      type: object
    Session:
      properties:
        session_id:
          type: string
        title:
          type: string
        model:
          type: string
        context:
          allOf:
          - $ref: '#/components/schemas/Context'
        created_at:
          description: UTC.
          format: date-time
          type: string
        updated_at:
          description: UTC.
          format: date-time
          type: string
        system:
          description: The chat's system prompt, if it has one.
          type: string
        summary:
          description: What the model reads in place of the compacted messages.
          type: string
        messages:
          description: The whole transcript, compacted messages included.
          items:
            allOf:
            - $ref: '#/components/schemas/SessionMessage'
          type: array
      required:
      - session_id
      - title
      - model
      - context
      - created_at
      - updated_at
      - system
      - summary
      - messages
      type: object
    SessionHead:
      properties:
        session_id:
          type: string
        title:
          type: string
        model:
          type: string
        context:
          allOf:
          - $ref: '#/components/schemas/Context'
        created_at:
          description: UTC.
          format: date-time
          type: string
        updated_at:
          description: UTC.
          format: date-time
          type: string
      required:
      - session_id
      - title
      - model
      - context
      - created_at
      - updated_at
      type: object
    SessionMessage:
      properties:
        role:
          enum:
          - user
          - assistant
          - tool
          type: string
        content:
          type: string
        tool_calls:
          default: []
          description: An assistant's, as Ollama writes them.
          items:
            additionalProperties: true
            type: object
          type: array
        tool_name:
          default: ''
          description: The tool whose result this is.
          type: string
      required:
      - role
      - content
      type: object
    SessionPage:
      properties:
        sessions:
          description: Newest first.
          items:
            allOf:
            - $ref: '#/components/schemas/SessionHead'
          type: array
        next_cursor:
          anyOf:
          - type: string
          - type: 'null'
          description: Send it as `cursor` for the next page. Null on the last.
      required:
      - sessions
      - next_cursor
      type: object
    SessionPatch:
      additionalProperties: false
      properties:
        title:
          description: The new title.
          maxLength: 200
          minLength: 1
          type: string
      required:
      - title
      type: object
    Tool:
      type: object
      properties:
        type:
          type: string
          enum:
          - function
        function:
          type: object
          properties:
            name:
              type: string
            description:
              type: string
            parameters:
              type: object
              description: A JSON Schema of the arguments.
          required:
          - name
      required:
      - type
      - function
    Usage:
      description: Summed over the model calls that the request took, compaction included.
      properties:
        prompt_tokens:
          type: integer
        completion_tokens:
          type: integer
        total_tokens:
          type: integer
      required:
      - prompt_tokens
      - completion_tokens
      - total_tokens
      type: object
    UsageSums:
      type: object
      properties:
        requests:
          type: integer
        prompt_tokens:
          type: integer
        completion_tokens:
          type: integer
      required:
      - requests
      - prompt_tokens
      - completion_tokens
