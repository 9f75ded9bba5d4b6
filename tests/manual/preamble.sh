# This runs before a page's snippets. It makes any failure end the script, and starts a proxy with default settings.
set -euo pipefail

curl() {
    command curl --silent --show-error --fail "$@"
}

# A reader runs `thinkproxy serve` in a terminal of its own, and first stops the proxy that was running there.
thinkproxy() {
    if (( BASH_SUBSHELL )) || [[ $1 != serve ]]; then
        command thinkproxy "$@"
        return
    fi
    if [[ ${proxy-} ]]; then
        kill "$proxy"
        wait "$proxy"
    fi
    env thinkproxy "$@" &
    proxy=$!
    until command curl --silent --output /dev/null http://127.0.0.1:8080/health; do
        kill -0 "$proxy"
        sleep 0.05
    done
}

# A request's line reaches the log a moment after its reply.
jq() {
    if [[ ${*: -1} == *.log ]]; then
        until grep --quiet '"request"' "${*: -1}"; do sleep 0.05; done
    fi
    command jq "$@"
}

thinkproxy serve --backend http://127.0.0.1:8000
