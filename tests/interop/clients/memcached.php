<?php
// Usage: memcached.php HOST PORT text|binary. Prints what each call returned, as JSON.
[, $host, $port, $protocol] = $argv;
$cache = new Memcached();
$cache->setOption(Memcached::OPT_BINARY_PROTOCOL, $protocol === 'binary');
$cache->setOption(Memcached::OPT_TCP_NODELAY, true);
$cache->setOption(Memcached::OPT_COMPRESSION, false);
$cache->addServer($host, (int) $port);

$cache->setMulti(['word' => 'b', 'number' => 10, 'list' => [1, 'two']], 100);
$cache->append('word', 'c');
$cache->prepend('word', 'a');
$seen['many'] = $cache->getMulti(['word', 'absent', 'list']);
$seen['add'] = [$cache->add('word', 'x'), $cache->add('new', 'x')];
$seen['replace'] = [$cache->replace('absent', 'x'), $cache->replace('new', 'y')];
$token = $cache->get('word', null, Memcached::GET_EXTENDED)['cas'];
$seen['cas'] = [$cache->cas($token, 'word', 'first'), $cache->cas($token, 'word', 'second')];
$seen['count'] = [$cache->increment('number', 5), $cache->decrement('number', 2), $cache->increment('absent')];
$seen['touch'] = [$cache->touch('word', 100), $cache->touch('absent', 100)];
$seen['delete'] = [$cache->delete('new'), $cache->delete('new')];
$seen['items'] = $cache->getStats()["$host:$port"]['curr_items'];
$seen['version'] = substr($cache->getVersion()["$host:$port"], 0, 4);
$seen['flush'] = [$cache->flush(), $cache->get('word')];
$cache->quit();
echo json_encode($seen);
