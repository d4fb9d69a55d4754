<?php
// Drives a part of Symfony, with default settings, against the address given.
require __DIR__ . '/check.php';
require 'Symfony/Component/Cache/autoload.php';
require 'Symfony/Component/Lock/autoload.php';

use Symfony\Component\Cache\Adapter\{RedisAdapter, RedisTagAwareAdapter};
use Symfony\Component\Lock\{LockFactory, Store\RedisStore};

function save(RedisTagAwareAdapter $cache, string $key, string $value, array $tags): void
{
    same(true, $cache->save($cache->getItem($key)->set($value)->tag($tags)));
}

function tags(Redis $redis): void
{
    $cache = new RedisTagAwareAdapter($redis, 'app');
    save($cache, 'home', 'H', ['page', 'news']);
    save($cache, 'about', 'A', ['page']);
    save($cache, 'feed', 'F', ['news']);
    same(true, $cache->invalidateTags(['news']));
    same([false, true, false], array_map([$cache, 'hasItem'], ['home', 'about', 'feed']));
    same('A', $cache->getItem('about')->get());
    same(true, $cache->deleteItem('about'));
    save($cache, 'about', 'B', []);
    same(true, $cache->invalidateTags(['page']));
    same('B', $cache->getItem('about')->get());
    same(true, $cache->clear());
    same(0, $redis->dbSize());
}

// Each tag's set is written early and then left alone, which would make it the first to be evicted.
function tagsInAFullCache(Redis $redis): void
{
    $cache = new RedisTagAwareAdapter($redis, 'app');
    $keys = array_map(fn ($number) => "page$number", range(1, 200));
    array_map(fn ($key) => save($cache, $key, 'old', ["of-$key"]), $keys);
    for ($round = 0; $round < 80; $round++) {
        iterator_to_array($cache->getItems($keys));
        $redis->pipeline();
        array_map(fn ($key) => $redis->setEx("$round:$key", 1000, str_repeat('x', 1000)), $keys);
        $redis->exec();
    }
    same(true, $redis->info()['evicted_keys'] > 5000);
    same(true, [] !== array_filter($keys, [$cache, 'hasItem']));
    same(true, $cache->invalidateTags(array_map(fn ($key) => "of-$key", $keys)));
    same([], array_filter($keys, [$cache, 'hasItem']));
}

function refusedPolicy(Redis $redis): void
{
    $cache = new RedisTagAwareAdapter($redis, 'app');
    same(false, $cache->save($cache->getItem('home')->set('H')->tag('page')));
    same(0, $redis->dbSize());
}

function locks(Redis $redis): void
{
    $factory = new LockFactory(new RedisStore($redis));
    [$one, $other, $third] = array_map([$factory, 'createLock'], ['job', 'job', 'job']);
    same([true, false, false], [$one->acquire(), $other->acquire(), $other->acquireRead()]);
    $one->refresh();
    same([true, false], [$one->isAcquired(), $other->isAcquired()]);
    $one->release();
    same([true, true, false], [$one->acquireRead(), $other->acquireRead(), $third->acquire()]);
    $other->release();
    same([true, false], [$one->acquire(), $other->acquireRead()]);
}

$argv[1](RedisAdapter::createConnection("redis://$argv[2]"));
echo "done\n";
