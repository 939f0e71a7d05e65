from: {python: shop.py}
expose:
  tip: {readonly: false}
  receipt: {readonly: true}
