"""A `Page` as HTML. The template is a string because a Flower app bundle carries no HTML file."""

import jinja2

from fl_app.report.page import Page

_STYLE = """
* { box-sizing: border-box }
body { margin: 0 auto; max-width: 76rem; padding: 1.5rem clamp(.6rem, 3vw, 2rem);
  background: #f5f6f8; color: #1c2430; font: 15px/1.45 system-ui, sans-serif }
h1, h2, p, li, dt, dd { overflow-wrap: anywhere }
h1 { margin: 0; font-size: 1.6rem }
h2, summary { margin: 0; font-size: 1.05rem; font-weight: 600 }
summary { cursor: pointer }
p { margin: .35rem 0 .7rem; color: #465060; max-width: 60rem }
.note { max-width: none; padding: .55rem .8rem; border-left: 4px solid #c77700;
  background: #fff3d9; color: inherit }
dl { display: flex; flex-wrap: wrap; gap: .7rem; margin: 1rem 0 }
dl div { flex: 1 1 9rem; padding: .6rem 1rem }
dt { color: #465060; font-size: .85rem }
dd { margin: 0; font-size: 1.35rem; font-weight: 600 }
main { display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)) }
section, dl div { background: #fff; border: 1px solid #dde1e7; border-radius: 8px }
section { min-width: 0; padding: 1rem }
.wide { grid-column: 1 / -1 }
figure { margin: .6rem 0 0 }
ul ~ p { margin-bottom: 0; font-size: .9rem }
svg { display: block; width: 100%; height: auto }
ul { display: flex; flex-wrap: wrap; gap: .15rem .9rem; margin: .4rem 0 0; padding: 0;
  list-style: none; font-size: .85rem }
li i { display: inline-block; width: .75rem; height: .75rem; margin-right: .35rem;
  border-radius: 2px }
.scroll { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: .9rem }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #e6e9ee; text-align: left;
  vertical-align: top }
.number { text-align: right; font-variant-numeric: tabular-nums }
td.number { white-space: nowrap }
.best { background: #a9dcc0 } .near { background: #e0f2e4 } .behind { background: #fde7b0 }
.far { background: #f5b7ae } .absent { background: #e6e9ee }
@media (max-width: 30rem) {
  th, td { padding: .3rem; font-size: .8rem }
  td.number { white-space: normal }
}
"""

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ page.title }}</title>
<style>{{ style | safe }}</style>
</head>
<body>
<h1>{{ page.title }}</h1>
<p>{{ page.lead }}</p>
{% for note in page.notes %}<p class="note">{{ note }}</p>{% endfor %}
<dl>
{% for name, value in page.figures %}<div><dt>{{ name }}</dt><dd>{{ value }}</dd></div>{% endfor %}
</dl>
<main>
{% for section in page.sections %}
<section{% if section.wide %} class="wide"{% endif %}>
{% if section.folded %}<details><summary>{{ section.title }}</summary>
{% else %}<h2>{{ section.title }}</h2>{% endif %}
{% if section.chart %}
<figure role="img" aria-label="{{ section.title }}">{{ section.chart.svg | safe }}</figure>
<ul>{% for name, colour in section.chart.legend %}
<li><i style="background: {{ colour }}"></i>{{ name }}</li>{% endfor %}</ul>
{% endif %}
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
{% if section.table %}{% set numbers = section.table.numbers %}
<div class="scroll"><table>
<tr>{% for name in section.table.header %}
<th{% if loop.index0 in numbers %} class="number"{% endif %}>{{ name }}</th>{% endfor %}</tr>
{% for row in section.table.rows %}<tr>{% for entry in row %}
<td class="{{ 'number' if loop.index0 in numbers }} {{ entry.shade or '' }}">{{ entry }}</td>
{% endfor %}</tr>{% endfor %}
</table></div>
<ul>{% for one in section.key %}<li><i class="{{ one.shade }}"></i>{{ one }}</li>{% endfor %}</ul>
{% endif %}
{% for line in section.footnotes %}<p>{{ line }}</p>{% endfor %}
{% if section.folded %}</details>{% endif %}
</section>
{% endfor %}
</main>
</body>
</html>
"""


def render(page: Page) -> str:
    """The page, with all its text escaped."""
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(_PAGE)
    return template.render(page=page, style=_STYLE)
