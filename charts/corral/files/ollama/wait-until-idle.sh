quiet=0
while [ $quiet -lt 5 ]; do
  sleep 1
  quiet=$((quiet + 1))
  for model in $(ollama ps | tail -n +2 | cut -d ' ' -f 1); do
    quiet=0
    ollama stop "$model" >/dev/null 2>&1
  done
done
