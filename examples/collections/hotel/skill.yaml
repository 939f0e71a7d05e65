from: {python: hotel.py}
negative_examples: [Find me a flight]
expose:
  "*": {readonly: true}
  book: {readonly: false}
