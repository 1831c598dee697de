set -ef
stored=$(ollama list)
# Each name becomes the one that Ollama lists: `library/chat` is `chat:latest`.
wanted=$(sed -E 's/\s//g; /^$/d; s/:local$//I; /:[^/]*$/!s/$/:latest/
  s,^registry\.ollama\.ai/,,I; s,^library/([^/]*)$,\1,I' "$1")
missing=$(printf %s "$wanted" | grep -vixF "$(printf %s "$stored" | cut -d ' ' -f 1)") || [ $? = 1 ]
[ -z "$missing" ] || { echo Waiting for Corral to pull $missing; exit 1; }
