"""Redis's side of each operation. A script is one round trip and one atomic step.

A conversation has three keys: its list, newest first as LangChain's own class keeps it; its note;
and the position of its oldest record. Every key that a script touches is one of its KEYS.
"""

import hashlib
from typing import NamedTuple

from coldagent.stores.contract import MARK_BYTES, MARKER_SECONDS


class Script(NamedTuple):
    source: str
    sha: bytes


def _script(body: str) -> Script:
    source = f"local call = redis.call\n{body}"
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode())


# KEYS: a conversation's three, one more, and the markers.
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
for i = 5, #KEYS do markers[i - 4] = call('GET', KEYS[i]) or '' end
markers = table.concat(markers, ' ')
"""

READ = _script(
    _LOG
    + """
local limit, since, before = string.match(ARGV[1], '(%d+) (%d+) (%d+)')
before = math.max(first, math.min(finish, before))
local start = math.max(first, math.min(since, before), before - limit)
return {first, start, mark_at(start - 1), records(start, before),
        call('GET', note) or '', call('GET', KEYS[4]) or '', markers}
"""
)

# `Write.is_in`, `fits` and `first_kept`. Every read that can fail comes before the first write,
# and that write is one that a full Redis refuses. Gives 0 if refused, and otherwise a few of the
# user's other conversations if they should be checked for expiry.
WRITE = _script(
    _LOG
    + """
local index, name, new_note = KEYS[4], ARGV[2], ARGV[3]
local seen, at, keep_from, ttl, edits, own, state =
  string.match(ARGV[1], '^(%d+) (%d*) (%d+) (%S*) (%d+)\\n([^\\n]*)\\n(.*)$')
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
  return {}
end

local is_new = latest[1] ~= name and (own ~= '' or not call('ZSCORE', index, name))
  and call('ZADD', index, (latest[2] or 0) + 1, name) == 1
for i = 1, 3 do
  if ttl < 0 then call('PERSIST', KEYS[i]) else call('PEXPIRE', KEYS[i], ttl) end
end
-- The index must outlive every conversation in it, or forget would miss one.
if ttl < 0 then
  call('PERSIST', index)
elseif index_ttl < ttl and (index_ttl ~= -1 or call('ZCARD', index) == 1) then
  call('PEXPIRE', index, ttl)
end
return is_new and latest[1] and ttl >= 0 and call('ZRANDMEMBER', index, 16) or {}
"""
)

# The scripts below take KEYS: the index, and each conversation's three. ARGV: their names.

LIVE = _script("""
local live = {}
for i, name in ipairs(ARGV) do
  if call('EXISTS', KEYS[3 * i - 1], KEYS[3 * i]) > 0 then
    live[#live + 1] = name
  elseif call('ZSCORE', KEYS[1], name) then
    pcall(call, 'ZREM', KEYS[1], name)  -- a read-only server can still list
  end
end
return live
""")

# One more key is the marker, and one more argument its token. The deletions come first, because
# a full Redis lets a script go on once it has written.
ERASE = _script(f"""
call('DEL', KEYS[#KEYS], unpack(KEYS, 2, #KEYS - 1))
for i = 1, #ARGV - 1 do call('ZREM', KEYS[1], ARGV[i]) end
call('SET', KEYS[#KEYS], ARGV[#ARGV], 'EX', {MARKER_SECONDS})
""")

NAMES = _script("return call('ZRANGE', KEYS[1], 0, ARGV[1], 'REV')")

SWAP = _script("""
if (call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then call('DEL', KEYS[1]) else call('SET', KEYS[1], ARGV[2]) end
return 1
""")
