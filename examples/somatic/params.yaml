dedup: true
window: 500
filter:
  min_qual: 30
