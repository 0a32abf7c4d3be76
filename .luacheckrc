-- Redis runs Lua 5.1, with these globals. `require` comes from llm_server/store/scripts.py.
std = 'lua51'
read_globals = {'ARGV', 'KEYS', 'cjson', 'cmsgpack', 'redis', 'struct'}
max_line_length = 100
