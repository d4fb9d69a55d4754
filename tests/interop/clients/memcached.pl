# Usage: memcached.pl HOST:PORT. Prints what each call returned, as JSON.
use strict;
use warnings;
use Cache::Memcached::Fast;
use JSON::PP;

my $cache = Cache::Memcached::Fast->new(
    { servers => [ $ARGV[0] ], connect_timeout => 20, io_timeout => 20 });
$cache->set_multi([ word => 'abc' ], [ list => [ 'one', 'two' ] ]);
my %seen = (
    many    => $cache->get_multi(qw(word absent list)),
    version => substr($cache->server_versions->{ $ARGV[0] }, 0, 4),
);
$cache->flush_all;
$seen{flushed} = $cache->get('word');
print encode_json(\%seen);
