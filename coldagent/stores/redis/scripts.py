"""Redis's side of each operation. A script is one round trip and one atomic step.

A conversation has three keys: its list, newest first as LangChain's own class keeps it; its note;
and the position of its oldest record. Every key that a script touches is one of its KEYS.

A user has an index of conversations, by last write, and another of those that expire, by when.
"""

import hashlib
from typing import NamedTuple

from coldagent.stores.contract import MARK_BYTES, MARKER_SECONDS


class Script(NamedTuple):
    """A script is Lua source, with the SHA-1 by which Redis caches it."""

    source: str
    sha: bytes


def _script(body: str) -> Script:
    source = f"local call = redis.call\n{body}"
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode())


# KEYS: a conversation's three, `own_keys` more, and the markers.
_LOG = f"""
local chat, note = KEYS[1], KEYS[2]
local function mark(record) return string.sub(record or '', 1, {MARK_BYTES}) end
local first = tonumber(call('GET', KEYS[3]) or 0)
local finish = first + call('LLEN', chat)
local function mark_at(position)
  return position >= first and mark(call('LINDEX', chat, finish - 1 - position)) or ''
end
local function records(from, before)
  return from < before and call('LRANGE', chat, finish - before, finish - 1 - from) or {{}}
end
local markers = {{}}
for i = 4 + own_keys, #KEYS do markers[#markers + 1] = call('GET', KEYS[i]) or '' end
markers = table.concat(markers, ' ')
"""

READ = _script(
    "local own_keys = 1"
    + _LOG
    + """
local limit, since, before = string.match(ARGV[1], '(%d+) (%d+) (%d+)')
before = math.max(first, math.min(finish, before))
local start = math.max(first, math.min(since, before), before - limit)
return {first, start, mark_at(start - 1), records(start, before),
        call('GET', note) or '', call('GET', KEYS[4]) or '', markers}
"""
)

# Applies a `Write`, with the checks of `Write.is_in`, `fits` and `first_kept`. Every read that can
# fail comes before the first write, and that write is one that a full Redis rejects. Returns 0 if
# the `Write` is rejected, and otherwise the user's other conversations that are due to expire.
WRITE = _script(
    "local own_keys = 2"
    + _LOG
    + """
local index, expiries, name, new_note = KEYS[4], KEYS[5], ARGV[2], ARGV[3]
local seen, at, keep_from, ttl, now, edits, own, state =
  string.match(ARGV[1], '^(%d+) (%d*) (%d+) (%S*) (%d+) (%d+)\\n([^\\n]*)\\n(.*)$')
seen, at, keep_from = tonumber(seen), tonumber(at), tonumber(keep_from)
for _, record in ipairs(own ~= '' and records(at or seen, finish) or {}) do
  if mark(record) == own then return {} end
end
if seen < first or seen > finish or (at and seen ~= finish) then return 0 end
local old_note = call('GET', note)
if state ~= mark_at(seen - 1) .. mark(old_note) .. markers then return 0 end
ttl = tonumber(ttl) or call('PTTL', finish > first and chat or note)
local latest, index_ttl = call('ZRANGE', index, -1, -1, 'WITHSCORES'), call('PTTL', index)

if new_note == '' then call('DEL', note) elseif new_note ~= '=' then call('SET', note, new_note) end
for i = 4, edits + 3, 2 do
  if tonumber(ARGV[i]) >= first then call('LSET', chat, finish - 1 - ARGV[i], ARGV[i + 1]) end
end
if at then call('LTRIM', chat, finish - at, -1); finish = at end
for i = edits + 4, #ARGV do call('LPUSH', chat, ARGV[i]) end
finish = finish + #ARGV - 3 - edits
for position = keep_from, keep_from > first and finish - 1 or -1 do
  local head = string.sub(mark_at(position), 1, 18)
  if string.find(head, '"turn"', 1, true) or string.find(head, '"human"', 1, true) then
    call('LTRIM', chat, 0, finish - 1 - position)
    call('SET', KEYS[3], position)
    break
  end
end
if call('EXISTS', chat, note) == 0 then
  call('DEL', KEYS[3])
  call('ZREM', index, name)
  call('ZREM', expiries, name)
  return {}
end

if latest[1] ~= name and (own ~= '' or not call('ZSCORE', index, name)) then
  call('ZADD', index, (latest[2] or 0) + 1, name)
end
for i = 1, 3 do
  if ttl < 0 then call('PERSIST', KEYS[i]) else call('PEXPIRE', KEYS[i], ttl) end
end
-- The index must outlive every conversation in it, or forget would miss one.
if ttl < 0 then
  call('PERSIST', index)
elseif index_ttl < ttl and (index_ttl ~= -1 or call('ZCARD', index) == 1) then
  call('PEXPIRE', index, ttl)
end
if ttl < 0 then call('ZREM', expiries, name) else call('ZADD', expiries, now + ttl, name) end
index_ttl = call('PTTL', index)
if index_ttl < 0 then call('PERSIST', expiries) else call('PEXPIRE', expiries, index_ttl) end
local due = call('ZRANGEBYSCORE', expiries, 0, '(' .. now, 'LIMIT', 0, 500)
-- Clocks differ, so one may turn out to be there still.
for _, other in ipairs(due) do call('ZADD', expiries, now + 60000, other) end
return due
"""
)

# LIVE and ERASE take KEYS: the two indexes, and each conversation's three. ARGV: their names.

LIVE = _script("""
local live = {}
for i, name in ipairs(ARGV) do
  if call('EXISTS', KEYS[3 * i], KEYS[3 * i + 1]) > 0 then
    live[#live + 1] = name
  else
    for index = 1, 2 do pcall(call, 'ZREM', KEYS[index], name) end  -- a replica can still list
  end
end
return live
""")

# Further keys go too, but the last is the marker, and one more argument its token. The deletions
# come first, because a full Redis lets a script go on once it has written.
ERASE = _script(f"""
call('DEL', KEYS[#KEYS], unpack(KEYS, 3, #KEYS - 1))
for i = 1, #ARGV - 1 do call('ZREM', KEYS[1], ARGV[i]); call('ZREM', KEYS[2], ARGV[i]) end
call('SET', KEYS[#KEYS], ARGV[#ARGV], 'EX', {MARKER_SECONDS})
""")

# KEYS: each conversation's list and note.
STAMPS = _script(f"""
local stamps = {{}}
for i = 2, #KEYS, 2 do
  local newest = call('LINDEX', KEYS[i - 1], 0)
  stamps[i / 2] = newest and
    string.sub(newest, 1, {MARK_BYTES}) .. call('GETRANGE', KEYS[i], 0, {MARK_BYTES - 1}) or ''
end
return stamps
""")

NAMES = _script("return call('ZRANGE', KEYS[1], 0, ARGV[1], 'REV')")

SWAP = _script("""
if (call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then call('DEL', KEYS[1]) else call('SET', KEYS[1], ARGV[2]) end
return 1
""")
