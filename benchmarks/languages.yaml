# Model-written sentences, not checked by native speakers. `facts` are what was said, and a
# question about it whose key words are in another form.
de:
  facts:
    - ["Ich habe zwei Katzen.", "Wie heißt meine Katze?"]
    - ["Meine Schwestern wohnen in Bremen.", "Was weißt du über meine Schwester?"]
    - ["Ich bin allergisch gegen Nüsse.", "Welche Allergie habe ich?"]
    - ["Wir haben drei Kinder.", "Wie alt ist mein Kind?"]
    - ["Ich sammle alte Bücher.", "Welches Buch passt zu mir?"]
    - ["Ich arbeite als Tischlerin.", "Was ist meine Arbeit?"]
    - ["Im Garten wachsen Kartoffeln.", "Wann ernte ich die erste Kartoffel?"]
    - ["Meine Hunde sind Pudel.", "Welche Rasse ist mein Hund?"]
  small_talk:
    - Danke, das ist gut
    - Guten Morgen!
    - Alles klar
    - Vielen Dank für die Hilfe
    - Tschüss, bis später
    - Ja, genau
    - Wie geht es dir?
    - Das klingt prima
es:
  facts:
    - ["Tengo dos gatos.", "¿Cómo se llama mi gata?"]
    - ["Soy alérgica al marisco.", "¿Qué alergia tengo?"]
    - ["Trabajo en un hospital.", "¿Dónde trabajaba yo?"]
    - ["Mis hermanas estudian en Quito.", "¿Qué sabes de mi hermano?"]
    - ["Colecciono relojes antiguos.", "¿Qué reloj me recomiendas?"]
    - ["Ayer compré una bicicleta.", "¿Qué he comprado?"]
    - ["Escribo canciones tristes.", "¿De qué trata mi canción?"]
    - ["Juego al tenis los lunes.", "¿A qué suelo jugar?"]
  small_talk:
    - Muchas gracias
    - Buenos días
    - Vale, perfecto
    - Hola, ¿qué tal?
    - Hasta luego
    - De acuerdo
    - Genial, eso es todo
    - Gracias por tu ayuda
fr:
  facts:
    - ["J'ai deux chevaux.", "Comment s'appelle mon cheval ?"]
    - ["Je suis allergique aux noix.", "Quelle est mon allergie ?"]
    - ["Je travaille dans une banque.", "Quel est mon travail ?"]
    - ["Nous habitons à Nantes.", "Où est-ce que j'habite ?"]
    - ["J'ai acheté un piano.", "Qu'est-ce que je voulais acheter ?"]
    - ["Mes voisines sont bruyantes.", "Que sais-tu de mon voisin ?"]
    - ["Je lis trois journaux.", "Quel est mon journal ?"]
    - ["Je cuisine sans sel.", "Comment dois-je cuisiner ?"]
  small_talk:
    - Merci beaucoup
    - Bonjour, ça va ?
    - D'accord
    - C'est parfait
    - Bonne nuit
    - À bientôt
    - Oui, très bien
    - Merci pour ton aide
pt:
  facts:
    - ["Tenho dois cachorros.", "Como se chama a minha cachorra?"]
    - ["Sou alérgico a camarão.", "Qual é a minha alergia?"]
    - ["Trabalho numa escola.", "Onde eu trabalhava?"]
    - ["Moramos em Recife.", "Onde eu moro?"]
    - ["Comprei um violino.", "O que eu queria comprar?"]
    - ["As minhas filhas são gêmeas.", "Que idade tem o meu filho?"]
    - ["Planto limões no quintal.", "Quando colho o meu limão?"]
    - ["Estudo medicina.", "O que estou estudando?"]
  small_talk:
    - Muito obrigada
    - Bom dia
    - Tudo bem?
    - Tá bom, valeu
    - Até logo
    - Sim, claro
    - Ótimo, entendi
    - Obrigado pela ajuda
ru:
  facts:
    - ["У меня две кошки.", "Как зовут мою кошку?"]
    - ["У меня аллергия на орехи.", "Что ты знаешь о моей аллергии?"]
    - ["Я работаю в школе.", "Где моя работа?"]
    - ["Моя сестра в Казани.", "Что подарить моей сестре?"]
    - ["Я купил машину.", "Какого цвета моя машина?"]
    - ["Мы живём в Томске.", "Где я живу?"]
    - ["Я играю на гитаре.", "Какая у меня гитара?"]
    - ["Мои дети любят плавать.", "Что нравится моему ребёнку?"]
  small_talk:
    - Большое спасибо
    - Доброе утро
    - Привет, как дела?
    - Хорошо, понятно
    - До свидания
    - Да, отлично
    - Спасибо за помощь
    - Ладно
zh:
  facts:
    - ["我养了两只猫。", "我的猫咪叫什么？"]
    - ["我对花生过敏。", "我有什么过敏症？"]
    - ["我住在成都。", "我的住址是哪里？"]
    - ["我妹妹是医生。", "我妹做什么？"]
    - ["我每天跑步。", "我多久跑一次？"]
    - ["我买了一辆自行车。", "我的车是什么样的？"]
    - ["我喜欢喝绿茶。", "我爱什么茶？"]
    - ["我在学钢琴。", "我弹什么琴？"]
  small_talk:
    - 谢谢你
    - 早上好
    - 好的，明白了
    - 再见
    - 太好了
    - 没问题
    - 非常感谢你的帮助
    - 你好吗？
ja:
  facts:
    - ["猫を二匹飼っています。", "私が飼った動物は？"]
    - ["卵アレルギーがあります。", "私のアレルギーは何でしたか？"]
    - ["札幌に住んでいます。", "私の住所はどこ？"]
    - ["銀行で働いています。", "私が働く場所は？"]
    - ["毎朝走ります。", "私はいつ走った？"]
    - ["ギターを買いました。", "私は何を買った？"]
    - ["妹は看護師です。", "妹さんの仕事は？"]
    - ["すしが好きです。", "私の好物は？"]
  small_talk:
    - ありがとうございます
    - おはようございます
    - わかりました
    - はい、そうです
    - さようなら
    - 了解です
    - いいですね
    - 助かりました
