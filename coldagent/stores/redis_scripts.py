"""Redis's side of each operation. A script is one round trip and one atomic step.

Every script gets the same keys. The list is newest first, as LangChain's own class keeps it.
"""

import hashlib
from typing import NamedTuple

from coldagent.stores.contract import MARK_BYTES


class Script(NamedTuple):
    source: str
    sha: bytes


def _script(body: str) -> Script:
    source = _PRELUDE + body
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode())


# Only one key is sent, since each costs the client time. The others share its hash tag, and so
# its slot.
_PRELUDE = f"""
local call, chat = redis.call, KEYS[1]
local user, name = string.match(chat, '^(.-}}):chat:(.*)$')
local summary, index = user .. ':summary:' .. name, user .. ':index:'
local function profile(member) return user .. ':profile:' .. member end
local function mark(record) return string.sub(record, 1, {MARK_BYTES}) end
local function keys_of(other) return user .. ':chat:' .. other, user .. ':summary:' .. other end
local function exists(other) return call('EXISTS', keys_of(other)) > 0 end
local function remove(other)
  call('DEL', keys_of(other))
  call('ZREM', index, other)
end
"""

LOAD = _script("""
return {call('LRANGE', chat, 0, ARGV[1] - 1), call('LLEN', chat),
        call('GET', summary) or '', call('GET', profile(ARGV[2])) or ''}
""")

# The steps of Append.plan. Every read that can fail comes before the first write, and that write
# is the one that a full Redis refuses.
APPEND = _script("""
local keep, protect, ttl = string.match(ARGV[1], '(%d+) (%d+) (%d+)')
local seen, new_summary, summary_seen = ARGV[2], ARGV[3], ARGV[4]
local length, own = call('LLEN', chat), mark(ARGV[#ARGV])
local since, age, batch = nil, 0, 1
while not since and age < length do
  for _, record in ipairs(call('LRANGE', chat, age, age + batch - 1)) do
    if mark(record) == own then return end
    if mark(record) == seen then since = age; break end
    age = age + 1
  end
  batch = batch * 2
end
if seen == '' then since = length end
local stale = not since or (new_summary ~= '' and (call('GET', summary) or '') ~= summary_seen)
local latest, index_ttl = call('ZRANGE', index, -1, -1, 'WITHSCORES'), call('PTTL', index)

for i = 5, #ARGV do length = call('LPUSH', chat, ARGV[i]) end
keep = tonumber(keep)
if protect ~= '0' then
  keep = stale and length or math.max(keep, protect + since)
  if new_summary ~= '' and not stale then call('SET', summary, new_summary) end
end
while keep > 0 and keep < length do
  local head = string.sub(call('LINDEX', chat, keep - 1), 1, 18)
  if string.find(head, '"turn"', 1, true) or string.find(head, '"human"', 1, true) then
    call('LTRIM', chat, 0, keep - 1)
    break
  end
  keep = keep - 1
end

if latest[1] ~= name then call('ZADD', index, (latest[2] or 0) + 1, name) end
if ttl == '0' then
  for _, key in ipairs({chat, summary, index}) do call('PERSIST', key) end
else
  call('PEXPIRE', chat, ttl)
  call('PEXPIRE', summary, ttl)
  -- The index must outlive every conversation in it, or forget would miss one.
  if index_ttl ~= -1 and index_ttl < tonumber(ttl) then call('PEXPIRE', index, ttl) end
  for _, other in ipairs(call('ZRANGE', index, 0, 1)) do
    if not exists(other) then remove(other) end
  end
  if index_ttl == -1 and call('ZCARD', index) == 1 then call('PEXPIRE', index, ttl) end
end
""")

POP = _script("""
if mark(call('LINDEX', chat, 0) or '') ~= ARGV[1] then return 0 end
call('LTRIM', chat, ARGV[2], -1)
if ARGV[3] == '1' then call('DEL', summary) end
if not exists(name) then remove(name) end
return 1
""")

CLEAR = _script("remove(name)")

# The default conversation is checked by name too: LangChain's own class keeps no index.
CONVERSATIONS = _script("""
local names, live = call('ZREVRANGE', index, 0, -1), {}
if not call('ZSCORE', index, '') then names[#names + 1] = '' end
for _, other in ipairs(names) do
  if exists(other) then live[#live + 1] = other end
end
return live
""")

SWAP_PROFILE = _script("""
local key = profile(ARGV[1])
if (call('GET', key) or '') ~= ARGV[2] then return 0 end
if ARGV[3] == '' then call('DEL', key) else call('SET', key, ARGV[3]) end
return 1
""")

FORGET = _script("""
for _, other in ipairs(call('ZRANGE', index, 0, -1)) do remove(other) end
remove('')
call('DEL', profile(ARGV[1]))
""")
