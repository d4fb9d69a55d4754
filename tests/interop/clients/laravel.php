<?php
// Drives a part of Laravel, with a new application's settings, against the address given.
require __DIR__ . '/check.php';
require 'Illuminate/autoload.php';

use Illuminate\Foundation\Application;

class Job
{
    public static array $done = [];

    public function fire($job, $name): void
    {
        if ($name === 'flaky' && $job->attempts() === 1) {
            $job->release();
            return;
        }
        self::$done[] = $name;
        $job->delete();
    }
}

function tags(Application $app): void
{
    $cache = $app['cache']->store('redis');
    $cache->tags(['people', 'artists'])->put('ann', 'A', 600);
    $cache->tags(['people', 'authors'])->forever('bob', 'B');
    $cache->tags(['authors'])->flush();
    same('A', $cache->tags(['people', 'artists'])->get('ann'));
    same(null, $cache->tags(['people', 'authors'])->get('bob'));
    $cache->tags(['people'])->flush();
    same(null, $cache->tags(['people', 'artists'])->get('ann'));
    $lock = $cache->lock('report', 600);
    same([true, false, true], [$lock->get(), $cache->lock('report', 600)->get(), $lock->release()]);
}

function queue(Application $app): void
{
    $queue = $app['queue']->connection('redis');
    $queue->bulk([Job::class], 'first');
    $queue->push(Job::class, 'flaky');
    $queue->later(3600, Job::class, 'distant');
    $queue->later(0, Job::class, 'due');
    same(4, $queue->size());
    while ($job = $queue->pop()) {
        $job->fire();
    }
    same([['first', 'due', 'flaky'], 1], [Job::$done, $queue->size()]);

    // A worker that dies leaves its job reserved, until retry_after has passed.
    $queue->push(Job::class, 'abandoned');
    same([1, null], [$queue->pop()->attempts(), $queue->pop()]);
    Illuminate\Support\Carbon::setTestNow(now()->addSeconds(100));
    same(2, $queue->pop()->attempts());

    $blocking = $app['queue']->connection('blocking');
    same(null, $blocking->pop());
    if (pcntl_fork() === 0) {
        usleep(100_000);
        $app['redis']->purge();
        $blocking->push(Job::class, 'awaited');
        exit;
    }
    while (!$job = $blocking->pop());
    same('awaited', $job->payload()['data']);
    pcntl_wait($status);
}

[$host, $port] = explode(':', $argv[2]);
$server = ['host' => $host, 'port' => $port];
$queue = ['driver' => 'redis', 'connection' => 'default', 'queue' => 'default', 'retry_after' => 90];
$app = new Application();
$app->instance('config', new Illuminate\Config\Repository([
    'database' => ['redis' => [
        'client' => 'phpredis',
        'options' => ['prefix' => 'laravel_database_'],
        'default' => $server + ['database' => 0],
        'cache' => $server + ['database' => 1],
    ]],
    'cache' => ['prefix' => 'laravel_cache', 'stores' => ['redis' => ['driver' => 'redis', 'connection' => 'cache']]],
    'queue' => ['connections' => ['redis' => $queue, 'blocking' => ['queue' => 'other', 'block_for' => 1] + $queue]],
]));
Illuminate\Support\Facades\Facade::setFacadeApplication($app);
foreach (['Redis', 'Cache', 'Queue'] as $part) {
    $app->register("Illuminate\\$part\\{$part}ServiceProvider");
}
$argv[1]($app);
echo "done\n";
