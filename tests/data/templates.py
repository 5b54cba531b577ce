"""Model-written chat templates that leave out and refuse what those of real families do."""
# ruff: noqa: E501

R1 = """<s>{% for m in messages if m.role == 'system' %}{% if loop.last %}{{ m.content }}{% endif %}
{%- endfor %}{% for m in messages %}
{%- if m.role == 'user' %}<User>{{ m.content }}
{%- elif m.role == 'tool' %}<out>{{ m.content }}</out>
{%- elif m.role == 'assistant' %}{{ '' if loop.previtem.role == 'tool' else '<Assistant>' }}
{%- if m.content is none %}{% for c in m.tool_calls %}
{{- '<call>' + c.function.name + '<sep>' + c.function.arguments + '</call>' }}{% endfor %}
{%- else %}{{ m.content.split('</think>') | last }}{% endif %}</s>
{%- endif %}{% endfor %}{{ '<Assistant><think>\n' if add_generation_prompt else '' }}"""

V31 = """<s>{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'user' %}<User>{{ m.content }}
{%- elif m.role == 'tool' %}<out>{{ m.content }}</out>
{%- elif m.role == 'assistant' %}{{ '' if loop.previtem.role == 'tool' else '<Assistant></think>' }}
{{- m.content.split('</think>') | last }}{% for c in m.tool_calls %}
{{- '<call>' + c.function.name + '<sep>' + c.function.arguments + '</call>' }}{% endfor %}</s>
{%- endif %}{% endfor %}
{%- if add_generation_prompt %}<Assistant>{{ '<think>' if thinking else '</think>' }}{% endif %}"""

GPT_OSS = """<start>developer<msg>
{{- messages[0].content if messages[0].role in ('system', 'developer') else '' }}
{%- for t in tools or [] %} // {{ t.function.description }} type {{ t.function.name }}{% endfor %}<end>
{%- for m in messages %}
{%- if m.role == 'user' %}<start>user<msg>{{ m.content }}<end>
{%- elif m.role == 'tool' %}<start>functions<msg>{{ m.content }}<end>
{%- elif m.tool_calls %}{% set f = m.tool_calls[0].function %}
{%- if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif -%}
<start>assistant to={{ f.name }}<channel>commentary<msg>{{ f.arguments | tojson }}<call>
{%- elif m.role == 'assistant' %}
{%- if loop.last and m.thinking %}<start>assistant<channel>analysis<msg>{{ m.thinking }}<end>
{%- endif %}<start>assistant<channel>final<msg>{{ m.content }}{{ '<return>' if loop.last else '<end>' }}
{%- endif %}{% endfor %}{{ '<start>assistant' if add_generation_prompt else '' }}"""

QWEN3 = """{% if tools %}<im>system\n{{ tools | tojson }}<im_end>{{ '\n' }}{% endif %}
{%- for m in messages if m.role != 'developer' %}<im>{{ m.role + '\n' }}
{%- if m.role == 'assistant' and loop.last %}
{{- '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}{% endif %}
{{- m.content.split('</think>') | last }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{{- '<im_end>\n' }}{% endfor %}{{ '<im>assistant\n' if add_generation_prompt else '' }}"""

GLM = """[gMASK]{% if tools %}<system>{{ tools | tojson }}{% endif %}
{%- for m in messages if m.role != 'developer' %}<{{ m.role }}>
{%- if m.role == 'assistant' %}
{{- '\n<think>' + (m.reasoning_content or '' if loop.last else '') + '</think>' }}{% endif %}
{{- '\n' + (m.content.split('</think>') | last | trim) }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function.name }}
{%- for k, v in c.function.arguments.items() %}<key>{{ k }}<value>{{ v }}{% endfor %}</tool_call>
{%- endfor %}{% endfor %}{{ '<assistant>' if add_generation_prompt else '' }}"""

GEMMA = """<s>{% for m in messages %}
{%- if m.role != ('assistant' if loop.index0 % 2 else 'user') %}
{{- raise_exception('roles must alternate') }}{% endif %}
{{- '<turn>' + ('model' if loop.index0 % 2 else 'user') + '\n' + m.content | trim + '</turn>\n' }}
{%- endfor %}{{ '<turn>model\n' if add_generation_prompt else '' }}"""

GRANITE = """{% if tools %}<role>tools</role>{{ tools | tojson(indent=4) }}</s>{% endif %}
{%- for m in messages %}{{ '<role>' + m.role + '</role>' + m.content + '</s>\n' }}{% endfor %}
{{- '<role>assistant</role>' if add_generation_prompt else '' }}"""

FAMILIES = {
    "r1": R1,
    "v3.1": V31,
    "gpt-oss": GPT_OSS,
    "qwen3": QWEN3,
    "glm": GLM,
    "gemma": GEMMA,
    "granite": GRANITE,
    "first call only": "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% if m.tool_calls %}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}",
    "none": None,
}
