description: Lists more numbers than a model should read at once.
readonly: true
run: {command: [sh, -c, 'echo "[$(seq 1 9999 | tr "\n" ,)10000]"']}
