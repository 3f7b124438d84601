#!lua flags=no-writes,allow-oom
-- Reads keys at one instant. An argument that ends in a colon stands for every key under it.

local READERS = {
  hash = function(key) return { 'hashes', key, redis.call('HGETALL', key) } end,
  zset = function(key) return { 'sorted_sets', key, redis.call('ZRANGE', key, 0, -1, 'WITHSCORES') } end,
  string = function(key) return { 'strings', key, redis.call('GET', key) } end,
  none = function() end,
}

local found = {}
for _, name in ipairs(ARGV) do
  for _, key in ipairs(name:sub(-1) == ':' and redis.call('KEYS', name .. '*') or { name }) do
    local kind = redis.call('TYPE', key).ok
    found[#found + 1] = assert(READERS[kind], 'a backup cannot hold a ' .. kind)(key)
  end
end
return found
