-- Keeps requests and new connections waiting while its map says so. It only ever delays them:
-- when a wait ends, for whatever reason, they go on to the rules that follow.

local orders = Map.new("current/tidewall-queue.map", Map._str)
local routes = Map.new("current/routes.map", Map._beg)

local MOST_WAITING = 10000
local CENSUS_MS = 1000

-- By key of the map: the last queue that something has waited in.
local queues = {}

local function now_ms()
  local now = core.now()
  return now.sec * 1000 + now.usec // 1000
end

-- HAProxy ends a stream without telling us, so those that wait are counted afresh in each period.
local function new_census()
  return { period = 0, present = 0, before = 0 }
end
local everyone = new_census()

local function size(census, period)
  if period ~= census.period then
    census.before = period == census.period + 1 and census.present or 0
    census.period, census.present = period, 0
  end
  return census.present + census.before
end

-- `from` is the period in which it was last counted, if any.
local function move(census, period, from, stays)
  size(census, period)
  if from == period then
    census.present = census.present - 1
  elseif from == period - 1 then
    census.before = census.before - 1
  end
  if stays then
    census.present = census.present + 1
  end
end

-- A quarter of the connections is left for other services.
local room = nil
local function has_room(period)
  room = room or math.min(MOST_WAITING, core.get_info().Maxconn * 3 // 4)
  return size(everyone, period) < room
end

-- The queue that is shut under this key, and the time that it may last.
local function shut_queue(txn, key, now)
  local id, limit, until_ = (orders:lookup(key) or ""):match("^(%x+):(%d+):(%a+)$")
  if not id or (until_ == "server" and txn.f:nbsrv(key:match(":(.*)")) > 0) then
    return nil
  end
  local queue = queues[key]
  if not queue then
    queue = { census = new_census(), entered = 0, forwarded = 0, dropped = 0 }
    queues[key] = queue
  end
  if queue.id ~= id then
    queue.id, queue.since, queue.longest = id, now, 0
  end
  return queue, tonumber(limit)
end

local function is_true(sample)
  return sample == true or sample == 1
end

-- HAProxy does not read from an HTTP/1 client whose request waits. The agent finds those that have
-- hung up, and names them here. By address: when it said so.
local hung_up, hung_up_at, cleared_at = {}, 0, 0

local function has_given_up(txn, is_http, since, now)
  -- A full buffer stops reading too. A TCP client may shut its side once it has sent its part.
  if not txn.req:may_recv() and txn.req:input() < (is_http and 4096 or 1) then
    return true
  elseif not is_http or now - hung_up_at > CENSUS_MS then
    return false
  end
  local address = (txn.f:fc_src() or ""):gsub("^::ffff:", "") .. " " .. (txn.f:fc_src_port() or "")
  return since <= (hung_up[address] or 0)
end

local function wait(txn, key, is_http)
  local now = now_ms()
  local period = now // CENSUS_MS
  local since, counted = txn:get_var("txn.queue_since"), txn:get_var("txn.queue_period")
  local queue, limit = shut_queue(txn, key, now)
  local is_shut = queue and now - math.min(queue.since, since or now) < limit
  local is_old_worker = is_true(txn.f:stopping())

  if not since then
    if not is_shut or is_old_worker or not has_room(period) then
      return act.CONTINUE
    end
    since, queue.entered = now, queue.entered + 1
    txn:set_var("txn.queue_since", since)
    txn:set_var("txn.queue_key", key)
  end
  queue = queues[key]
  queue.longest = math.max(queue.longest, now - since)

  local is_gone = has_given_up(txn, is_http, since, now)
  local stays = is_shut and not is_old_worker and not is_gone
  if not stays or counted ~= period then
    move(everyone, period, counted, stays)
    move(queue.census, period, counted, stays)
    txn:set_var("txn.queue_period", period)
  end
  if is_gone then
    queue.dropped = queue.dropped + (is_http and 1 or 0)
    return act.ABORT
  elseif stays then
    -- However many wait, that is about 20,000 looks a second.
    act.wake_time(math.max(4, size(everyone, period) // 20))
    return act.YIELD
  elseif is_shut then
    queue.forwarded = queue.forwarded + 1
  end
  return act.CONTINUE
end

local function routed_key(route)
  local backend = route and route:match("^[^|]*")
  return backend and "edge:" .. backend
end

-- As the edge's own rules look it up, which come too late for this.
local function http_route(txn)
  local host = (txn.f:req_fhdr("host") or ""):match("[^:/]+") or ""
  local target = host:lower():gsub("%.+$", "") .. (txn.f:path() or "") .. "/"
  return routes:lookup(target) or routes:lookup((target:gsub("^[^./]+", "*")))
end

core.register_action("tidewall-queue-route", { "http-req" }, function(txn)
  local key = txn:get_var("txn.queue_key") or routed_key(http_route(txn))
  return key and wait(txn, key, true) or act.CONTINUE
end)

core.register_action("tidewall-queue-port", { "tcp-req" }, function(txn, port)
  local key = txn:get_var("txn.queue_key") or routed_key(routes:lookup("tcp:" .. port .. "/"))
  return key and wait(txn, key, false) or act.CONTINUE
end, 1)

core.register_action("tidewall-queue-call", { "http-req" }, function(txn, backend)
  return wait(txn, "call:" .. backend, true)
end, 1)

core.register_action("tidewall-queue-connection", { "tcp-req" }, function(txn, backend)
  return wait(txn, "call:" .. backend, false)
end, 1)

core.register_cli({ "show", "queues" }, "Tidewall's queues", function(applet)
  local lines, period = { "# key id waiting entered forwarded dropped longest_ms" }, now_ms() // CENSUS_MS
  for key, it in pairs(queues) do
    local waiting = size(it.census, period)
    lines[#lines + 1] = table.concat({ key, it.id, waiting, it.entered, it.forwarded, it.dropped, it.longest }, " ")
  end
  applet:send(table.concat(lines, "\n") .. "\n")
end)

core.register_cli({ "drop", "waiting" }, "Drops a queued request, by IP and port", function(_, _, _, ip, port)
  local now = now_ms()
  if now - cleared_at > 60 * CENSUS_MS then
    hung_up, cleared_at = {}, now
  end
  hung_up[ip .. " " .. port], hung_up_at = now, now
end)
